"""Finding copies, and what every wrapper's rates do beside them."""

import pytest
import torch

from torchcal.data.copies import find_originals, is_first
from torchcal.data.samples import Items
from torchcal.data.splits import set_aside, split

from ..helpers import blobs


@pytest.mark.parametrize("n_classes", [2, 300])
@pytest.mark.parametrize("blur", [torch.clone, lambda x: x * (1 + 3e-7), lambda x: x.bfloat16().float()])
def test_copies_are_found_through_rounding(blur, n_classes, device):
    x, labels = blobs(1500, n_classes, dimension=32)
    rows = torch.randint(1500, (1000,))
    found = find_originals(
        torch.cat([x, blur(x[rows])]).to(device), torch.cat([labels, labels[rows]]).to(device)
    )
    assert found.cpu().equal(torch.cat([torch.arange(1500), rows]))


@pytest.mark.parametrize(
    "distort", [torch.clone, lambda x: x + 1000, lambda x: 1e-9 * x, lambda x: x.double() + 1e6]
)
@pytest.mark.parametrize("noise", [0.7, 1e-2])
def test_distinct_items_are_no_copies(distort, noise):
    x, labels = blobs(2000, 5, dimension=16, noise=noise)
    assert is_first(find_originals(distort(x), labels)).all()


def test_equal_embeddings_with_other_labels_are_no_copies():
    assert find_originals(torch.ones(5, 3), torch.tensor([0, 1, 0, 2, 1])).tolist() == [0, 1, 0, 3, 1]


def test_a_split_keeps_copies_on_one_side():
    x, labels = blobs(200)
    first, second = split(Items(x.repeat(3, 1), labels.repeat(3).numpy()), 1 / 2)
    assert len(first.labels) == 300 and not torch.isin(first.embeddings[:, 0], second.embeddings[:, 0]).any()


def test_what_is_set_aside_does_not_depend_on_the_copies_and_leaves_them_their_share():
    once, thrice = set_aside(torch.arange(90), 1 / 3), set_aside(torch.arange(270) % 90, 1 / 3)
    assert all(a.equal(b[:90]) for a, b in zip(once, thrice, strict=True))
    assert thrice[0].sum() == 30 and thrice[1].sum() == 180
