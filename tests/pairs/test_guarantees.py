"""The pair guarantees, by exact enumeration and by simulation."""

from itertools import permutations

import pytest
import torch

from torchcal import CalibratedSiamese
from torchcal.pairs.reserves import pair_reserves

from ..helpers import blobs, every_pair, tolerates_little_data

pytestmark = tolerates_little_data
DIFFERENT, SAME = 0, 1


class Bag:
    """Items with any scores at all, looked up by number, and a first coordinate that sets their cluster."""

    def __init__(self, labels, scores, clusters):
        self.labels, self.scores, self.clusters = labels, scores + scores.T, clusters
        self.x = torch.stack([1000.0 * clusters, torch.arange(len(labels))], dim=1)

    def model(self, **options):
        model = CalibratedSiamese(score=lambda a, b: self.scores[a[:, 1].long(), b[:, 1].long()], **options)
        return model.fit(torch.tensor([[0.0, -1], [1000.0, -1]]))

    def cases(self, kind, new_classes, **options):
        """Every ordered test pair of one kind: its p-value, its weight and its two clusters."""
        model, sizes, seen, cases = (
            self.model(new_classes=new_classes, **options),
            self.labels.bincount(),
            None,
            [],
        )
        units = self.labels if new_classes else torch.arange(len(self.labels))
        pairs = [
            (i, j)
            for i, j in permutations(range(len(units)), 2)
            if (self.labels[i] == self.labels[j]) == kind
        ]
        for i, j in sorted(pairs, key=lambda pair: sorted(units[list(pair)].tolist())):
            rest = (units != units[i]) & (units != units[j])
            if seen is None or not rest.equal(seen):
                seen, _ = rest, model.calibrate(self.x[rest], self.labels[rest])
            weight = 1 / (sizes[self.labels[i]] * (sizes[self.labels[j]] - kind)) if new_classes else 1
            p_value = model.p_values(self.x[[i]], self.x[[j]])[0, kind]
            cases.append((p_value, weight, self.clusters[i], self.clusters[j]))
        return torch.tensor(cases, dtype=torch.float64).T


def worst_excess(p_values, weights):
    """By how much the share of p-values at or below some alpha exceeds it."""
    return max(
        (weights[p_values <= alpha].sum() / weights.sum() - alpha).item() for alpha in p_values.unique()
    )


def make_bag(kind, new_classes, hubs):
    """With hubs, the extreme scores all belong to a few items, which is where a reserve is tight."""
    labels = torch.arange(14) // 2 if new_classes else torch.arange(12) // 6
    if not hubs:
        labels = torch.cat([labels, labels[:1]])
    scores = torch.rand(len(labels), len(labels))
    if hubs:
        scores = torch.zeros_like(scores)
        first, second = (0, 1) if kind == SAME else (0, len(labels) - 2)
        units = labels if new_classes else torch.arange(len(labels))
        scores[(units == units[first]) | (units == units[second])] += 1 if kind == SAME else -1
    return Bag(labels, scores, torch.arange(len(labels)) % 3 == 0)


@pytest.fixture(autouse=True)
def coarse_bins(monkeypatch):
    monkeypatch.setattr("torchcal.pairs.evidence.bins_for", lambda n_clusters: 4096)


@pytest.mark.parametrize("side", [None, "query", "search", "both"])
@pytest.mark.parametrize("hubs", [False, True])
@pytest.mark.parametrize("new_classes", [False, True])
@pytest.mark.parametrize("kind", [DIFFERENT, SAME])
def test_every_reserve_passes_enumeration(kind, new_classes, hubs, side):
    options = {"clusters": 2, "side": side} if side else {}
    p_values, weights, first, second = make_bag(kind, new_classes, hubs).cases(kind, new_classes, **options)
    conditions = {None: [first * 0], "query": [first], "search": [second], "both": [first, second]}[side]
    for clusters in conditions:
        for cluster in clusters.unique():
            assert worst_excess(p_values[clusters == cluster], weights[clusters == cluster]) <= 1e-6


@pytest.mark.parametrize("new_classes", [False, True])
@pytest.mark.parametrize("kind", [DIFFERENT, SAME])
def test_half_the_reserve_fails_enumeration(kind, new_classes, monkeypatch):
    labels = torch.arange(16) // (8 if kind == SAME and not new_classes else 2)
    units = labels if new_classes else torch.arange(16)
    if kind == SAME:  # a few items drive the scores
        scores = torch.rand(16, 1)[units].expand(16, 16)
    else:  # two camps: pairs across them are the most extreme, and pairs within the second the least
        camps = units % 2
        scores = torch.tensor([[1.0, 0.0], [0.0, 2.0]])[camps[:, None], camps]
    bag = Bag(labels, scores, labels * 0)
    assert worst_excess(*bag.cases(kind, new_classes)[:2]) <= 1e-6
    monkeypatch.setattr("torchcal.pairs.evidence.pair_reserves", lambda *args: pair_reserves(*args) / 2)
    assert worst_excess(*bag.cases(kind, new_classes)[:2]) > 1e-3


def raw_error_rates(model, x1, x2, same, alpha):
    dropped = model.p_values(x1, x2) <= alpha
    return torch.stack([dropped[~same, DIFFERENT].double().mean(), dropped[same, SAME].double().mean()])


def mean_error_rates(n, trials, distort=lambda x: x):
    rates = []
    for seed in range(trials):
        x, labels = blobs(n + 20_000, seed=seed)
        x = distort(x)
        model = CalibratedSiamese(copies="real").calibrate(x[:n], labels[:n])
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
