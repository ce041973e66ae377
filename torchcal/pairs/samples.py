"""Temperatures for a weighted sample of pair scores, and a check of its labels."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._core.grouping import running_sum, sum_by
from .._core.outliers import bulk_of, fences_around
from .._core.sorting import dense_ranks

Fit = Callable[[Tensor, Tensor, Tensor], tuple[float, Tensor]]
_CONDENSED = 1024


def fit_by_cluster(
    fit: Fit, logits: Tensor, same: Tensor, weights: Tensor, clusters: Tensor, n_clusters: int, pull: float
) -> tuple[list[float], Tensor]:
    """A temperature and a bias for each cluster, shrunk toward the pooled fit.

    Each cluster is fitted on its own pairs plus all pairs at `pull` times their weight. That shrinks
    under any objective, and leaves an empty cluster with the pooled fit.
    """
    pooled = _condense(logits, same, weights * pull)
    fits = []
    for cluster in range(n_clusters):
        own = clusters == cluster
        parts = zip(_condense(logits[own], same[own], weights[own]), pooled, strict=True)
        fits.append(fit(*(torch.cat(part) for part in parts)))
    return [temperature for temperature, _ in fits], torch.stack([bias for _, bias in fits])


def _condense(logits: Tensor, same: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Merge neighbouring values of each kind into their weighted mean."""
    if len(logits) <= 2 * _CONDENSED:
        return logits, same, weights
    ranks, n_ranks = dense_ranks(logits)
    cells = ranks * _CONDENSED // n_ranks * 2 + same
    totals, sums = (sum_by(cells, values, 2 * _CONDENSED) for values in (weights, weights * logits))
    (filled,) = totals.nonzero(as_tuple=True)
    return sums[filled] / totals[filled], filled % 2 == 1, totals[filled]


def typical_pairs(scores: Tensor, same: Tensor, weights: Tensor) -> Tensor:
    """`[M]`: false for outliers to the bulk of both kinds, of which one could flatten the temperature.

    Choosing pairs by their score does not bias a logistic fit.
    """
    ends = torch.stack([end for kind in (same, ~same) for end in bulk_of(scores[kind], weights[kind])])
    low, high = fences_around(*ends.aminmax())
    return (scores >= low) & (scores <= high)


def looks_inverted(scores: Tensor, same: Tensor, weights: Tensor, n_same: float, n_different: float) -> bool:
    """Whether matching pairs score higher than the others, by more than chance explains.

    It is a one-sided Mann-Whitney test, for so many independent pairs of each kind.
    """
    ranks, n_ranks = dense_ranks(scores)
    by_score = sum_by(2 * ranks + same, weights, 2 * n_ranks).view(-1, 2)
    different, matching = (by_score / by_score.sum(0)).T
    area = float(matching @ (running_sum(different) - different / 2))
    spread = math.sqrt((n_same + n_different + 1) / (12 * n_same * n_different))
    return area - 0.5 > max(0.05, 3.5 * spread) or (area > 0.95 and area - 0.5 > 2.5 * spread)
