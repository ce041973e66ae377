"""The line from a pair's score to its logit: its fit, and its form as tables for the tiles."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from ..calibration.temperature import TemperatureScaling
from ..tiles.tally import PairRule
from .head import DIFFERENT, SAME, Evidence
from .samples import fit_by_cluster, typical_pairs

# A cluster's temperature is fitted as if it also had this many items, classes or pairs from the pool.
_POOLED_UNITS = 30


def fit_scaling(scaling: TemperatureScaling, evidence: Evidence, n_clusters: int) -> None:
    """Set the temperature and the bias, one of each a cluster, leaving outliers out."""
    score, _, same, weight, table, known = evidence.sample
    score = score.nan_to_num(posinf=1e6, neginf=-1e6)
    typical = known & typical_pairs(score, same, weight)
    usable = not typical.all() and (typical & same).any() and (typical & ~same).any()
    rows = typical if usable else slice(None)
    data = -score[rows], same[rows], weight[rows]
    if n_clusters:
        pull = _POOLED_UNITS / evidence.units[SAME][0]
        scaling.assign(*fit_by_cluster(scaling.optimum, *data, table[rows] % n_clusters, n_clusters, pull))
    else:
        scaling.assign(*scaling.optimum(*data))


def rule_for_tiles(
    logit_of: Callable[[Tensor, list[Tensor]], Tensor], temperature: float, thresholds: Tensor, n_sides: int
) -> PairRule:
    """A wrapper's decisions as `[K, K]` tables over the clusters of a pair.

    Args:
        logit_of: from scores and each deciding side's clusters to logits.
        temperature: the largest, as a step in the score that rounding cannot lose.
        thresholds: `[K, 2]` scores.
        n_sides: how many items' clusters decide; 0 without clusters.
    """
    clusters = torch.arange(len(thresholds), device=thresholds.device)
    sides = [clusters[:, None], clusters[None]]
    zeros = thresholds.new_zeros(len(clusters), len(clusters))
    intercept, stepped = (logit_of(score, sides[:n_sides]) for score in (zeros, zeros + temperature))
    slope = (intercept - stepped) / temperature
    deciding = sides[: max(1, n_sides)]
    different = reduce(torch.minimum, (thresholds[side, DIFFERENT] for side in deciding))
    same = reduce(torch.maximum, (thresholds[side, SAME] for side in deciding))
    # Between the two the raw set is empty, and the more probable label decides.
    even = intercept / slope
    return PairRule(
        different.minimum(same.maximum(even)), same.maximum(different.minimum(even)), slope, intercept
    )
