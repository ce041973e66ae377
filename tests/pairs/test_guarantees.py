"""The pair guarantees, by simulation."""

import pytest
import torch

from torchcal import CalibratedSiamese

from ..helpers import blobs, every_pair, tolerates_little_data

pytestmark = tolerates_little_data
DIFFERENT, SAME = 0, 1


def raw_error_rates(model, x1, x2, same, alpha):
    dropped = model.p_values(x1, x2) <= alpha
    return torch.stack([dropped[~same, DIFFERENT].double().mean(), dropped[same, SAME].double().mean()])


def mean_error_rates(n, trials, distort=lambda x: x):
    rates = []
    for seed in range(trials):
        x, labels = blobs(n + 20_000, seed=seed)
        x = distort(x)
        model = CalibratedSiamese().calibrate(x[:n], labels[:n])
        rates.append(raw_error_rates(model, x[n::2], x[n + 1 :: 2], labels[n::2] == labels[n + 1 :: 2], 0.1))
    return torch.stack(rates).mean(0)


def test_with_2000_items_both_rates_are_within_a_point_of_alpha():
    rates = mean_error_rates(2000, trials=100)
    assert ((rates > 0.09) & (rates <= 0.1)).all()


@pytest.mark.parametrize(
    "distort",
    [torch.clone, torch.sign, torch.zeros_like, lambda x: x[:, :2].round(), lambda x: 5 + 1e-7 * x],
    ids=["plain", "ties", "collapsed", "duplicates", "last bits"],
)
def test_with_few_items_both_rates_are_at_most_alpha(distort):
    assert (mean_error_rates(150, 30, distort) <= 0.1).all()


def identities(n_classes, seed, size=6):
    """Classes that differ in how spread out they are, so that their pairs are far from independent."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(n_classes * size) // size
    centres, spreads = (
        torch.randn(n_classes, 8, generator=generator),
        torch.rand(n_classes, 1, generator=generator),
    )
    return centres[labels] + (0.3 + 0.6 * spreads[labels]) * torch.randn(
        len(labels), 8, generator=generator
    ), labels


def test_the_rates_hold_on_new_classes():
    test = every_pair(*identities(150, seed=1000, size=3))
    models = (
        CalibratedSiamese(new_classes=True).calibrate(*identities(12, seed, size=15)) for seed in range(40)
    )
    assert (torch.stack([raw_error_rates(model, *test, 0.1) for model in models]).mean(0) <= 0.1).all()


def test_intervals_cover_the_true_rate_with_50_identities():
    model = CalibratedSiamese(alpha=0.05).calibrate(*identities(200, seed=1000))
    truth = model.evaluate(*identities(3000, seed=1001))
    reports = [model.evaluate(*identities(50, seed)) for seed in range(200)]
    for rate in ("miss_rate", "false_match_rate"):
        covered = [report[f"{rate}_low"] <= truth[rate] <= report[f"{rate}_high"] for report in reports]
        assert 0.9 <= sum(covered) / len(covered) < 1


def test_clusters_mend_a_region_that_one_threshold_fails():
    def two_regions(seed):
        x, labels = blobs(1500, seed=seed)
        return torch.where(labels[:, None] < 3, 2 * x + 50, x), labels

    model = CalibratedSiamese(clusters=2).fit(*two_regions(0)).calibrate(*two_regions(1))
    x, labels = two_regions(2)
    pooled = CalibratedSiamese().calibrate(*two_regions(1)).evaluate(x[labels < 3], labels[labels < 3])
    report = model.evaluate(x, labels)
    assert pooled["miss_rate"] > 0.25
    assert max(report["miss_rate_cluster_0"], report["miss_rate_cluster_1"]) < 0.125
