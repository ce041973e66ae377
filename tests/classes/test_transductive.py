import math

import pytest
import torch

from torchcal import CalibrationWarning, TransductiveClassifier, metrics

from ..helpers import blobs, tolerates_little_data


def refit(x, labels, k, score):
    """The last item's p-value, from every item's score."""

    def distance(a, b):
        return (
            math.dist(a, b)
            if score == "euclidean"
            else math.dist(*([v / math.hypot(*u) for v in u] for u in (a, b))) ** 2
        )

    def nearest(i, same):
        others = [distance(x[i], x[j]) for j in range(len(x)) if j != i and (labels[i] == labels[j]) == same]
        return round(sum(sorted(others + [math.inf] * k)[:k]), 13)

    sums = [(nearest(i, True), nearest(i, False)) for i in range(len(x))]
    scores = [1 if within == beyond else within / beyond if beyond else math.inf for within, beyond in sums]
    return sum(score >= scores[-1] * (1 - 1e-11) for score in scores) / len(x)


@tolerates_little_data
@pytest.mark.parametrize("score", ["euclidean", "cosine"])
@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("ties", [False, True])
def test_p_values_equal_a_brute_force_refit(score, k, ties, device):
    x, labels = blobs(40, 3, dimension=2)
    x = x.round() + 0.5 if ties else x
    labels[:3] = torch.tensor([3, 4, 4])
    model = TransductiveClassifier(score=score, k=k, copies="real").to(device).enroll(x[:30], labels[:30])
    expected = [
        [refit([*x[:30].tolist(), query], [*labels[:30].tolist(), label], k, score) for label in range(5)]
        for query in x[28:].tolist()
    ]
    assert model(x[28:]).p_values.tolist() == expected


@tolerates_little_data
@pytest.mark.parametrize("distort", [torch.clone, torch.sign, torch.zeros_like])
def test_coverage(distort):
    coverages = []
    for seed in range(40):
        x, labels = blobs(400, 4, noise=1.3, seed=seed)
        model = TransductiveClassifier().enroll(distort(x[:100]), labels[:100])
        coverages.append(metrics.coverage(model.p_values(distort(x[100:])) > 0.1, labels[100:]))
    assert sum(coverages) / 40 > 0.89


def test_small_classes_warn_and_unusable_input_is_refused():
    x, labels = blobs(60, 3)
    with pytest.warns(CalibrationWarning, match="1 classes have k=1"):
        TransductiveClassifier().enroll(x, labels.index_fill(0, torch.tensor([0]), 9))
    with pytest.raises(ValueError, match="two classes"):
        TransductiveClassifier().enroll(x, labels * 0)
    with pytest.raises(ValueError, match="not in the support set"):
        TransductiveClassifier(score="learned").fit(x, labels).enroll(x, labels)


@tolerates_little_data
def test_with_copies_a_p_value_is_the_larger_of_counting_them_and_not(device):
    x, labels = blobs(80, 3)
    repeated = torch.cat([torch.arange(40), torch.randint(10, (30,))])
    both = TransductiveClassifier().to(device).enroll(x[repeated], labels[repeated])
    readings = [
        TransductiveClassifier(copies="real").enroll(x[rows], labels[rows]) for rows in (repeated, slice(40))
    ]
    assert both.p_values(x).cpu().equal(torch.maximum(*(reading.p_values(x) for reading in readings)))
    assert len(both.evaluate(x[40:], labels[40:]).plot().axes) == 2
