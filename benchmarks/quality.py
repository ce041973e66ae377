"""Error rates, calibration and set sizes on real embeddings. Each function measures one random split."""

import math
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from torchcal import (
    CalibratedClassifier,
    CalibratedSearch,
    CalibratedSiamese,
    CalibrationWarning,
    ConformalHead,
    metrics,
)

from .data import Labelled, load, support_and_queries, thirds

ALPHA, FEWEST_NEW_CLASSES = 0.05, 30


def all_pairs(model, data: Labelled, by_class: bool):
    """Every pair's score, kind and weight, through `forward`."""
    first, second = torch.triu_indices(len(data.x), len(data.x), 1)
    features = model.scorer.features(data.x)
    parts = zip(first.split(4096), second.split(4096), strict=True)
    scores = torch.cat([model.scorer(features[a], features[b]) for a, b in parts])
    same, sizes = data.labels[first] == data.labels[second], data.labels.bincount()[data.labels].double()
    weights = (
        1 / (sizes[first] * (sizes[second] - same.long())) if by_class else torch.ones(len(same)).double()
    )
    return scores, same, weights


def pair_scores(data, seed, new_classes):
    reference, calibration, test = thirds(data, seed, new_classes)
    row = {}
    for score in ("euclidean", "learned"):
        model = (
            CalibratedSiamese(score=score, new_classes=new_classes).fit(*reference).calibrate(*calibration)
        )
        scores, same, weights = all_pairs(model, test, new_classes)
        cut = np.quantile(scores[same], 1 - ALPHA, weights=weights[same], method="inverted_cdf").item()
        row[score] = float(weights[~same & (scores <= cut)].sum() / weights[~same].sum())
    return row


def pair_rates(data, seed, new_classes):
    reference, calibration, test = thirds(data, seed, new_classes)
    pooled, clustered = (
        CalibratedSiamese(alpha=ALPHA, new_classes=new_classes, clusters=k)
        .fit(*reference)
        .calibrate(*calibration)
        for k in (0, 8)
    )
    plain, report = pooled.evaluate(*test), clustered.evaluate(*test)
    scores, same, _ = all_pairs(pooled, calibration, False)
    ordinary = ConformalHead(ALPHA).calibrate(scores[same]).threshold()
    scores, same, weights = all_pairs(pooled, test, new_classes)
    return {
        "ECE before": plain["ece_before"],
        "ECE": plain["ece"],
        "miss rate": plain["miss_rate"],
        "ordinary split conformal's": float(weights[same & (scores > ordinary)].sum() / weights[same].sum()),
        "false match rate": plain["false_match_rate"],
        "NLL, 8 clusters over none": report["nll"] / plain["nll"],
    }


def cluster_rates(data, seed):
    """The reference items stay the same, so that a cluster is the same region in every split."""
    reference, *rest = thirds(data, 0, size=len(data.x))
    rest = Labelled(*map(torch.cat, zip(*rest, strict=True)))
    order = np.random.default_rng(seed).permutation(len(rest.x))
    calibration, test = (rest.rows(rows[:2000]) for rows in np.array_split(order, 2))
    model = CalibratedSiamese(alpha=ALPHA, clusters=8).fit(reference.x[:2000]).calibrate(*calibration)
    report, regions = model.evaluate(*test), model.cluster_of(test.x)
    same = (test.labels[:, None] == test.labels).fill_diagonal_(False)
    pooled = CalibratedSiamese().calibrate(*calibration).threshold(miss_rate=ALPHA)
    missed = same & (torch.cdist(test.x, test.x) > pooled)
    return {
        "8 clusters": [report.get(f"miss_rate_cluster_{k}", math.nan) for k in range(8)],
        "one threshold": [float(missed[regions == k].sum() / same[regions == k].sum()) for k in range(8)],
    }


def search(data, seed):
    gallery, calibration, test = support_and_queries(data, seed, 5, 3000)
    model = CalibratedSearch(alpha=ALPHA).enroll(*gallery).calibrate(*calibration)

    def top_3(queries):
        index, score, _ = model(queries.x)
        return score.reshape(-1, 1), (gallery.labels[index] == queries.labels[:, None]).flatten()

    scores, match = top_3(test)
    on_distance = LogisticRegression(C=np.inf).fit(*top_3(calibration)).predict_proba(scores)[:, 1]
    report = model.evaluate(*test)
    return {
        "ECE, k = 1": model.evaluate(*test, k=1)["ece"],
        "k = 3": report["ece"],
        "k = 50": model.evaluate(*test, k=50)["ece"],
        "Brier": report["brier"],
        "on the distance": metrics.brier_score(on_distance, match),
    }


def match_sets(data, seed):
    gallery, calibration, test = support_and_queries(data, seed, 5, 3000)
    model = CalibratedSearch(alpha=ALPHA).enroll(*gallery).calibrate(*calibration)
    best = (
        torch.cdist(calibration.x, gallery.x)
        .where(calibration.labels[:, None] == gallery.labels, math.inf)
        .amin(1)
    )
    radius, report = ConformalHead(ALPHA).calibrate(best).threshold(), model.evaluate(*test)
    return {
        "coverage, any": report["coverage"],
        "all": model.evaluate(*test, cover="all")["coverage"],
        "set size, any": report["set_size"],
        "a fixed radius's": float((torch.cdist(test.x, gallery.x) <= radius).sum() / len(test.x)),
    }


def strangers(data, seed):
    gallery, calibration, test = support_and_queries(data, seed, 5, 3000)
    left_out = np.random.default_rng(seed).permutation(int(data.labels.max()) + 1)[::5]
    model = CalibratedSearch().enroll(*gallery.rows(~np.isin(gallery.labels, left_out)))
    nearest = model.calibrate(*calibration)(test.x[np.isin(test.labels, left_out)], k=1).score
    return {"accepted": float((nearest <= model.threshold(false_match_rate=ALPHA)).double().mean())}


def class_coverage(data, seed):
    support, calibration, test = support_and_queries(data, seed, 5, 2000)
    return {
        method: CalibratedClassifier(method=method, alpha=ALPHA)
        .enroll(*support)
        .calibrate(*calibration)
        .evaluate(*test)["coverage"]
        for method in ("lac", "aps", "raps", "saps", "distance")
    }


def class_set_sizes(data, seed, shots):
    support, calibration, test = support_and_queries(data, seed, shots, 2000)
    model = CalibratedClassifier(alpha=ALPHA).enroll(*support).calibrate(*calibration)
    means = torch.stack([support.x[support.labels == label].mean(0) for label in model.classes])
    scores, test_scores = (
        1 - (-torch.cdist(x, means).double().square()).softmax(1) for x in (calibration.x, test.x)
    )
    head = ConformalHead(ALPHA).calibrate(scores[range(len(scores)), calibration.labels])
    return {
        "torchcal": model.evaluate(*test)["set_size"],
        "LAC on class means": metrics.set_size(head(test_scores)),
    }


def class_miss_rates(data, seed):
    support, calibration, test = support_and_queries(data, seed, 5, 2000)
    row = {}
    for name, per_class in (("`per_class=True`", True), ("pooled", False)):
        model = (
            CalibratedClassifier(alpha=ALPHA, per_class=per_class).enroll(*support).calibrate(*calibration)
        )
        missed = ~model(test.x).prediction_set[range(len(test.x)), test.labels]
        row[name] = [float(missed[test.labels == label].double().mean()) for label in model.classes]
    return row


def drift(data, seed):
    support, calibration, test = support_and_queries(data, seed, 5, 3000)
    model = CalibratedClassifier(alpha=ALPHA).enroll(*support).calibrate(*calibration).update(*test)
    stream = test.rows(np.random.default_rng(seed).integers(len(test.x), size=3000))
    x = stream.x + 1.5 * data.x.std(0) * torch.randn(
        stream.x.shape, generator=torch.Generator().manual_seed(seed)
    )
    p_values, misses = model.p_values(x)[range(3000), stream.labels], 0
    for rows in torch.arange(3000).split(10):
        misses += int((p_values[rows] <= model.level).sum())
        model.update(x[rows], stream.labels[rows])
    return {"with `update`": misses / 3000, "without": float((p_values <= ALPHA).double().mean())}


# One split's coverage varies by half a point or more, and its share of strangers by over a point.
SPLITS, MORE_SPLITS = 5, {match_sets: 30, class_coverage: 30, class_miss_rates: 30, strangers: 150}


def tables(folder: Path) -> Iterator[tuple[str, dict[str, dict[str, float]]]]:
    """Each table's title and rows: means over the splits, and of a list its worst entry's mean."""
    paths = [folder / f"{name}.npz" for name in ("banking77", "omniglot", "seismic")]
    datasets = {path.stem: load(path) for path in paths if path.exists()}
    plain = {name: (data,) for name, data in datasets.items()}
    by_kind = {
        f"{name}, {'new' if new else 'seen'} classes": (data, new)
        for name, data in datasets.items()
        for new in (False, True)[: 1 + (int(data.labels.max()) >= FEWEST_NEW_CLASSES)]
    }
    by_shots = {
        f"{name}, up to {shots}": (data, shots) for name, data in datasets.items() for shots in (1, 5, 100)
    }
    for title, measure, rows in [
        ("Pairs", pair_rates, by_kind),
        ("False matches at a 5% miss rate", pair_scores, by_kind),
        ("The worst cluster's miss rate", cluster_rates, plain),
        ("Search probabilities", search, plain),
        ("Match sets", match_sets, plain),
        ("Strangers", strangers, plain),
        ("Class coverage", class_coverage, plain),
        ("Class set sizes, by examples a class", class_set_sizes, by_shots),
        (
            "The worst class's miss rate",
            class_miss_rates,
            {n: row for n, row in plain.items() if row[0].labels.max() < 10},
        ),
        ("Miss rate after noise is added", drift, plain),
    ]:
        seeds = range(MORE_SPLITS.get(measure, SPLITS))
        with warnings.catch_warnings(action="ignore", category=CalibrationWarning):
            splits = {
                name: [measure(data, seed, *more) for seed in seeds] for name, (data, *more) in rows.items()
            }
        if splits:
            yield title, {name: _average(results) for name, results in splits.items()}


def _average(results):
    """A cluster that was merged away has no figure."""
    return {
        column: float(np.ma.masked_invalid([row[column] for row in results]).mean(0).max())
        for column in results[0]
    }
