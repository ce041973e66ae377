"""Count a decision rule's errors over all pairs, item by item."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.grouping import sum_by
from .._core.types import ProcessGroup
from ..data.ranks import add_up
from .grids import FloatGrid
from .histogram import Histogram, pair_weights
from .protocols import Tiles
from .walk import Block, walk

# Logits are binned evenly in the float32 octave [256, 512).
_LOGIT_OFFSET = 384.0


class PairRule(NamedTuple):
    """How a pair is judged, by the clusters of its deciding item and of the other; all `[K, K]`."""

    accept: Tensor  # the set is {same} below this score
    reject: Tensor  # and {different} above this one
    slope: Tensor  # the logit is `intercept − slope * score`
    intercept: Tensor


class Weighted(NamedTuple):
    values: Tensor
    same: Tensor
    weights: Tensor


class Tally(NamedTuple):
    """What a report needs. `[2, ...]` fields hold non-matching pairs, then matching ones."""

    scores: Weighted
    logits: Weighted
    undecided: float  # the weight of the sets that hold both labels
    errors: Tensor  # [2, N]: the weight of the wrong pairs in which a row decides
    totals: Tensor  # [2, N]: the weight of all pairs in which it decides
    involved: Tensor  # [2, N]: `errors`, averaged with those in which it is the other item


def tally_all_pairs(
    tiles: Tiles,
    labels: Tensor,
    clusters: Tensor,
    rule: PairRule,
    item_weights: Tensor | None,
    group: ProcessGroup | None = None,
) -> Tally:
    """Judge all ordered pairs. Arguments as for `histogram.all_pairs`."""
    keyed = rule._replace(accept=tiles.keys_of(rule.accept, -1), reject=tiles.keys_of(rule.reject, 1))
    clustered = len(rule.accept) > 1
    # A rule that reads the same both ways needs each tile only once.
    symmetric = all(table.equal(table.T) for table in rule)
    orders = [keyed] if symmetric else [keyed, PairRule(*(table.T for table in keyed))]
    scores = Histogram(tiles.grid)
    logits = Histogram(FloatGrid(256, 512, 2**18 if clustered else 1, labels.device))
    sums = rule.accept.new_zeros(2, len(orders), 2, len(labels))  # kind, order, row or column, item
    undecided = rule.accept.new_zeros(())

    for block in walk(labels, group):
        keys = tiles.keys(block.rows, block.columns)
        weights = pair_weights(block, item_weights)
        for order, tables in enumerate(orders):
            accept, reject, slope, intercept = (_lay_out(t.to(keys.dtype), block, clusters) for t in tables)
            accepted = torch.lt(keys, accept, out=torch.empty_like(keys))
            rejected = torch.gt(keys, reject, out=torch.empty_like(keys))
            wrong, right = (rejected, accepted) if block.same else (accepted, rejected)
            by_row, by_column = (_weigh(wrong, block, item_weights, dim) for dim in (1, 0))
            sums[int(block.same), order, 0, block.rows] += by_row
            sums[int(block.same), order, 1, block.columns] += by_column
            undecided -= by_row.sum() + _weigh(right, block, item_weights, 1).sum()
            if clustered:
                shifted = (
                    tiles.scores_of(keys).clamp(-1e30, 1e30).mul_(-slope).add_(intercept + _LOGIT_OFFSET)
                )
                logits.add(logits.grid.bins(shifted), block.same, weights)
        scores.add(tiles.grid.bins(keys), block.same, weights)

    sample = scores.sample(tiles, group)
    by_score = Weighted(sample.score, sample.same, 2 * sample.weight)
    by_logit = by_score._replace(values=rule.intercept[0, 0] - rule.slope[0, 0] * sample.score)
    if clustered:
        same, _, bins, weight = logits.filled(group)
        by_logit = Weighted(logits.centres(bins) - _LOGIT_OFFSET, same, weight * 2 / len(orders))
    sums, totals = add_up(sums, group), _totals(labels, item_weights)
    both = float(totals.sum() + add_up(undecided, group) * 2 / len(orders))
    return Tally(
        by_score, by_logit, max(0.0, both), sums[:, 0, 0] + sums[:, -1, 1], totals, sums.sum(2).mean(1)
    )


def _lay_out(table: Tensor, block: Block, clusters: Tensor) -> Tensor:
    """A `[K, K]` table's entry for each pair of the block."""
    if len(table) == 1:
        return table[0, 0]
    return table.index_select(1, clusters[block.columns]).index_select(0, clusters[block.rows])


def _weigh(flags: Tensor, block: Block, item_weights: Tensor | None, dim: int) -> Tensor:
    """The weight of the flagged pairs, summed over `dim`."""
    flags = flags if block.mask is None else flags * block.mask.view(torch.uint8)
    if item_weights is None:
        return flags.sum(dim).double()
    rows, columns = (item_weights[int(block.same), part] for part in (block.rows, block.columns))
    summed, kept = (columns, rows) if dim == 1 else (rows[:, None], columns)
    return (flags * summed.to(flags.dtype)).sum(dim) * kept


def _totals(labels: Tensor, item_weights: Tensor | None) -> Tensor:
    ones = torch.ones_like(labels, dtype=torch.float64)
    different, same = (ones, ones) if item_weights is None else item_weights
    in_class = [sum_by(labels, factors, len(labels))[labels] for factors in (different, same)]
    return torch.stack([different * (different.sum() - in_class[0]), same * (in_class[1] - same)])
