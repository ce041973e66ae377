"""From embedded items or listed pairs to the evidence that pairs are calibrated on."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.types import ProcessGroup
from ..data.inputs import item_hashes, rows_of
from ..data.labels import number_labels
from ..data.samples import AnySample, Items, JudgedPairs, Pairs, labels_of
from ..errors import warn
from ..scores.base import Score
from ..scores.clusters import Clusters
from ..scores.custom import Custom, NetworkLogit
from ..tiles.histogram import PairSample, all_pairs, bins_for
from ..tiles.protocols import Tiles
from .head import Evidence
from .reserves import item_weights, pair_reserves
from .samples import looks_inverted

_PAIRS_CHECKED_FOR_REUSE = 4096


class SortedItems(NamedTuple):
    """Labelled items in class order, ready for a walk over their pairs."""

    tiles: Tiles
    labels: Tensor
    clusters: Tensor
    weights: Tensor | None


def check_labels(sample: AnySample, context: str = "") -> None:
    """Refuse data without both matching and non-matching pairs."""
    if not isinstance(sample, Items):
        if sample.same.all() or not sample.same.any():
            missing = "non-matching" if sample.same.all() else "matching"
            raise ValueError(f"there is no {missing} pair{context}, but both kinds are needed: check `same`")
        return
    n_classes = len(number_labels(labels_of(sample), sample.embeddings.device)[0])
    if n_classes < 2:
        raise ValueError(
            f"there is only one class{context}, so no non-matching pair: at least two are needed"
        )
    if n_classes == len(sample.embeddings):
        raise ValueError(f"no class has two items{context}, so there is no matching pair")


def sort_items(
    items: Items, scorer: Score, clusters: Clusters, new_classes: bool, n_tables: int
) -> SortedItems:
    labels, order = number_labels(labels_of(items), items.embeddings.device)[1].sort(stable=True)
    features = scorer.features(items.embeddings.index_select(0, order))
    tiles = scorer.tiles(features, labels, bins_for(n_tables))
    return SortedItems(tiles, labels, clusters(features), item_weights(labels) if new_classes else None)


def evidence_of_items(
    items: Items, scorer: Score, clusters: Clusters, new_classes: bool, group: ProcessGroup | None
) -> Evidence:
    n_tables = max(1, clusters.count)
    tiles, labels, regions, weights = sort_items(items, scorer, clusters, new_classes, n_tables)
    sample = all_pairs(tiles, labels, regions, n_tables, weights, group)
    sizes = labels.bincount()
    if isinstance(scorer, Custom):
        independent = min(float((sizes // 2).sum()), len(labels) / 2)
        if looks_inverted(sample.score, sample.same, sample.weight, independent / 4, len(labels) / 2):
            raise ValueError(
                "the score looks inverted: matching pairs score higher than the others. Larger must mean "
                "less alike, so negate a similarity"
            )
    units = [(len(labels), "items")] * 2
    if new_classes:
        units = [(len(sizes), "classes"), (int((sizes > 1).sum()), "classes of two or more items")]
    return Evidence(sample, pair_reserves(labels, regions, n_tables, new_classes), units)


def evidence_of_pairs(
    pairs: Pairs | JudgedPairs, scores: Tensor, sides: list[Tensor], scorer: Score, n_clusters: int
) -> Evidence:
    """Listed pairs count once in each deciding side's table, and are taken as independent."""
    same, scores = pairs.same, scores.double()
    n_same, n_different = int(same.sum()), int((~same).sum())
    if looks_inverted(scores, same, torch.ones_like(scores), n_same, n_different):
        output = " or the network's output" if isinstance(scorer, NetworkLogit | Custom) else ""
        raise ValueError(
            f"the labels{output} look inverted: pairs marked same score as less alike than the others. "
            "`same` must be 1 for a match; if 0 means a match, as in contrastive losses, flip it with "
            "`same == 0`, or with unpack=lambda batch: (batch[0], batch[1], batch[2] == 0)"
        )
    if _reuses_items(pairs.hashes):
        warn(
            "these listed pairs reuse items, so they are not independent and the error rates may not hold: "
            "pass (x, labels) instead, which allows for that"
        )
    tables = [clusters + side * n_clusters for side, clusters in enumerate(sides)] or [
        torch.zeros_like(same).long()
    ]
    bound = scorer.bound(scores, 2 * same.long() - 1, scorer.features(pairs[0][:256]))
    parts = [
        PairSample(scores, bound, same, torch.ones_like(scores), table, scores.isfinite()) for table in tables
    ]
    sample = PairSample(*map(torch.cat, zip(*parts, strict=True)))
    reserves = scores.new_ones(len(tables) * max(1, n_clusters), 2)
    return Evidence(sample, reserves, [(n_different, "non-matching pairs"), (n_same, "matching pairs")])


def reuse_hashes(x1: Any, x2: Any, n_pairs: int, n_before: int) -> np.ndarray:
    """`[B, 2]` hashes of a batch's inputs; zeros once enough pairs have come before it."""
    hashes = np.zeros((n_pairs, 2), dtype=np.int64)
    if n_before < _PAIRS_CHECKED_FOR_REUSE:
        checked = slice(_PAIRS_CHECKED_FOR_REUSE - n_before)
        hashes[checked] = np.stack([item_hashes(rows_of(x, checked)) for x in (x1, x2)], axis=1)
    return hashes


def _reuses_items(hashes: np.ndarray) -> bool:
    first, second = hashes[(hashes[:, 0] | hashes[:, 1]) != 0].T
    items = np.sort(np.concatenate([first, second[second != first]]))
    return bool((items[1:] == items[:-1]).any())
