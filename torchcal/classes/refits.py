"""Full conformal p-values for the nearest-neighbour ratio, without refitting.

Adding a query changes an item's `k` nearest distances only by replacing the last of them, so the sum
of the others and that last one are all that it takes to know every refit's scores.

Reference:
    Cherubin, Chatzikokolakis and Jaggi, "Exact optimization of conformal predictors via incremental and
    decremental learning", 2021.
"""

import math

import torch
from torch import Tensor

from .._core.precision import exact_ratio

_TIE = 1e-10  # ratios this close are equal but for float64 rounding


def nearest_within_and_beyond(by_class: Tensor, codes: Tensor) -> Tensor:
    """`[B, 2, k]`: some items' smallest distances within their class and to other classes.

    Args:
        by_class: `[B, C, k]`, their smallest distances to each class. Missing ones are `inf`.
        codes: `[B]`, their own classes.
    """
    k = by_class.shape[2]
    columns = codes[:, None, None].expand(-1, 1, k)
    beyond = by_class.scatter(1, columns, math.inf).flatten(1).topk(k, largest=False).values
    return torch.stack([by_class.gather(1, columns)[:, 0], beyond], dim=1)


def transductive_p_values(distances: Tensor, by_class: Tensor, nearest: Tensor, codes: Tensor) -> Tensor:
    """`[B, C]` p-values of each query with each label.

    Args:
        distances: `[B, N]`, from the queries to the items.
        by_class: `[B, C, k]`, each query's smallest distances to each class.
        nearest: `[N, 2, k]`, from `nearest_within_and_beyond`.
        codes: `[N]` classes.
    """
    query_scores = _ratio(by_class.sum(2), _smallest_elsewhere(by_class).sum(2)) * (1 - _TIE)
    kept, last = nearest[:, :, :-1].sum(2).T, nearest[:, :, -1].T
    within, beyond = kept + last
    if_joined = _ratio(distances.minimum(last[0]).add_(kept[0]), beyond)
    if_not = _ratio(within, distances.minimum(last[1]).add_(kept[1]))

    # Count as if the query joined no item's class, then correct the count within each class.
    ordered, order = query_scores.sort(dim=1)
    places = torch.searchsorted(ordered, if_not, right=True)
    passed = places.new_zeros(order.shape[0], order.shape[1] + 1)
    passed.scatter_add_(1, places, places.new_ones(()).expand_as(places))
    counts = torch.empty_like(order).scatter_(1, order, len(codes) - passed.cumsum(1)[:, :-1])
    needed = query_scores.index_select(1, codes)
    counts.scatter_add_(1, codes.expand_as(places), (if_joined >= needed).long() - (if_not >= needed).long())
    return exact_ratio(counts + 1, len(codes) + 1)


def _smallest_elsewhere(by_class: Tensor) -> Tensor:
    """`[B, C, k]`: each class's smallest distances to the others, which are among the `2k` smallest."""
    _, n_classes, k = by_class.shape
    values, places = by_class.flatten(1).topk(2 * k, largest=False)
    is_within = places[:, None] // k == torch.arange(n_classes, device=places.device)[:, None]
    return torch.where(is_within, math.inf, values[:, None]).topk(k, largest=False).values


def _ratio(within: Tensor, beyond: Tensor) -> Tensor:
    """0 / 0 and inf / inf are 1: as near to its class as to the others."""
    return (within / beyond).nan_to_num_(1.0, math.inf)
