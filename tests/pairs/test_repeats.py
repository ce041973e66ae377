import torch

from torchcal import CalibratedSiamese

from ..helpers import blobs, tolerates_little_data


@tolerates_little_data
def test_a_balanced_pair_loader_keeps_its_share_of_matches_though_they_repeat_most():
    x, labels = blobs(200, 20)
    is_same = (labels[:, None] == labels).fill_diagonal_(False)
    kinds = [mask.nonzero() for mask in (is_same, labels[:, None] != labels)]
    first, second = torch.cat([pairs[torch.randint(len(pairs), (8000,))] for pairs in kinds]).T
    pairs = x[first], x[second], labels[first] == labels[second]
    report = CalibratedSiamese().calibrate(*pairs).evaluate(*pairs)
    assert report["prior"] == 0.5 and report["ece"] < 0.02
