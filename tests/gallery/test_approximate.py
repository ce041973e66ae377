import faiss
import pytest
import torch

from torchcal import CalibratedSearch, load


@pytest.mark.parametrize("index", ["HNSW32", "IVF8,Flat", "SQfp16"])
def test_zero_vectors_crowd_no_neighbour_out_of_a_cosine_index(index):
    labels = torch.arange(900) % 30
    x = 0.75 * torch.randn(30, 128)[labels] + torch.randn(900, 128)
    gallery, names = torch.cat([torch.zeros(20, 128), x[:300]]), [None] * 20 + labels[:300].tolist()
    exact, approximate = (
        CalibratedSearch(score="cosine", index=factory)
        .enroll(gallery, names)
        .calibrate(x[300:600], labels[300:600])
        for factory in ("Flat", index)
    )
    found = approximate(x[600:], k=1).index
    assert (found == exact(x[600:], k=1).index).double().mean() > 0.97
    assert load(approximate.state_dict())(x[600:], k=1).index.equal(found)
    assert (approximate(x[600:601], k=320).score == 1).sum() == 20


@pytest.mark.parametrize(
    ("index", "inner"),
    [("PCA8,HNSW8", "index"), ("HNSW8,RFlat", "base_index"), ("IVF4_HNSW8,Flat", "quantizer")],
)
def test_an_hnsw_graph_inside_another_index_gets_the_default_breadth(index, inner):
    search = CalibratedSearch(index=index).enroll(torch.randn(200, 16))
    for model in (search, load(search.state_dict())):
        assert faiss.downcast_index(getattr(model.gallery._approximate.index, inner)).hnsw.efSearch == 64
