"""All pairs' scores as a weighted sample."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.types import ProcessGroup
from ..data.ranks import add_up
from .grids import Grid
from .protocols import Tiles
from .walk import Block, walk


class PairSample(NamedTuple):
    """Weighted pair scores, all `[M]`: the filled bins of a histogram, or listed pairs."""

    score: Tensor
    bound: Tensor  # never below a matching pair's score, and never above a non-matching pair's
    same: Tensor
    weight: Tensor
    table: Tensor  # which conformal table it is filed in
    known: Tensor  # false where the score is infinite, or in an open end bin


def bins_for(n_clusters: int) -> int:
    """Bins a histogram, so that the clusters' together stay within a few megabytes."""
    return min(2**16, 2**19 // n_clusters)


class Histogram:
    """Weights by kind of pair, cluster and bin."""

    def __init__(self, grid: Grid, n_clusters: int = 1) -> None:
        self.grid, self.n_clusters = grid, n_clusters
        # `scatter_add_` runs its rows in parallel, and unlike `bincount` never waits for the host.
        lanes = 1 << (min(torch.get_num_threads(), 8).bit_length() - 1) if grid.edges.is_cpu else 1
        self.counts = grid.edges.new_zeros(2, lanes, n_clusters * len(grid))
        self._cells = grid.edges.new_empty(0, dtype=torch.long)
        self._one = grid.edges.new_ones(1, 1)

    def add(self, bins: Tensor, same: bool, weights: Tensor | None) -> None:
        """Count a tile's bins. In cluster `k`, bin `i` is number `k * len(grid) + i`."""
        if len(self._cells) < bins.numel():
            self._cells = self._cells.new_empty(bins.numel())
        lanes = math.gcd(bins.numel(), self.counts.shape[1])
        cells = self._cells[: bins.numel()].view_as(bins).copy_(bins).view(lanes, -1)
        weights = self._one.expand_as(cells) if weights is None else weights.view(lanes, -1)
        self.counts[int(same), :lanes].scatter_add_(1, cells, weights)

    def filled(self, group: ProcessGroup | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each filled cell's kind, cluster, bin and weight, over all ranks."""
        counts = add_up(self.counts.sum(1), group).view(2, self.n_clusters, -1)
        same, cluster, position = counts.nonzero(as_tuple=True)
        return same.bool(), cluster, position, counts[same, cluster, position]

    def centres(self, bins: Tensor) -> Tensor:
        edges = self.grid.edges
        return (edges[(bins - 1).clamp(min=0)] + edges[bins.clamp(max=len(edges) - 1)]) / 2

    def sample(self, tiles: Tiles, group: ProcessGroup | None) -> PairSample:
        same, cluster, bins, weight = self.filled(group)
        edges = self.grid.edges
        infinity = edges.new_full((1,), math.inf)
        ends = torch.cat([-infinity, edges, infinity])
        bound = tiles.scores_of(ends[bins + 1], 1).where(same, tiles.scores_of(ends[bins], -1))
        inner = (bins > 0) & (bins < len(edges))
        return PairSample(tiles.scores_of(self.centres(bins)), bound, same, weight, cluster, inner)


def pair_weights(block: Block, item_weights: Tensor | None) -> Tensor | None:
    """`[R, C]` in float64, or None where every pair counts once."""
    if item_weights is None:
        return None if block.mask is None else block.mask.view(torch.uint8).double()
    factors = item_weights[int(block.same)]
    weights = factors[block.rows, None] * factors[block.columns]
    return weights if block.mask is None else weights.mul_(block.mask.view(torch.uint8))


def all_pairs(
    tiles: Tiles,
    labels: Tensor,
    clusters: Tensor,
    n_clusters: int,
    item_weights: Tensor | None,
    group: ProcessGroup | None = None,
) -> PairSample:
    """The histogram of all ordered pairs, each filed under its first item's cluster.

    Args:
        tiles: the scores of items that are sorted by class.
        labels: their `[N]` classes.
        clusters: their `[N]` clusters.
        n_clusters: how many there are; 1 without clustering.
        item_weights: `[2, N]` from `functional.reserves.item_weights`, or None to count pairs equally.
        group: a process group whose ranks share the tiles, or None.
    """
    histogram = Histogram(tiles.grid, n_clusters)
    starts = (clusters * len(tiles.grid)).int()
    for block in walk(labels, group):
        bins = tiles.grid.bins(tiles.keys(block.rows, block.columns, 1 if block.same else -1))
        weights = pair_weights(block, item_weights)
        if n_clusters > 1:
            histogram.add(bins + starts[block.columns], block.same, weights)
            bins += starts[block.rows, None]
        histogram.add(bins, block.same, weights)
    sample = histogram.sample(tiles, group)
    return sample if n_clusters > 1 else sample._replace(weight=2 * sample.weight)
