"""The pairs that a join considers: each item with its nearest neighbours.

Items are numbered through both tables, the left one first. One collection and two are then the same
thing: a table of neighbours, whose pairs have `first < second`.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class NeighbourTable(NamedTuple):
    """`[N, k]` items and their scores, nearest first. An item with fewer neighbours repeats its last."""

    items: Tensor
    scores: Tensor

    @property
    def width(self) -> int:
        return self.items.shape[1]

    def padded(self, width: int) -> "NeighbourTable":
        columns = torch.arange(width, device=self.items.device).clamp(max=self.width - 1)
        return self if width == self.width else self.select(columns.expand(len(self.items), -1))

    def select(self, columns: Tensor) -> "NeighbourTable":
        return NeighbourTable(self.items.gather(1, columns), self.scores.gather(1, columns))

    def without_self(self) -> "NeighbourTable":
        """Drop each item from its own list. Where copies of it crowded it out, drop the last instead."""
        is_self = self.items == torch.arange(len(self.items), device=self.items.device)[:, None]
        columns = torch.arange(self.width - 1, device=self.items.device)
        return self.select(columns + is_self[:, :-1].cumsum(1))

    def widened(self, wider: "NeighbourTable") -> "NeighbourTable":
        """Add neighbours from a wider search, which ties or an approximate index may have reordered.

        None of the present ones is lost, since the judge may have been asked about it.
        """
        present = self.items.sort().values
        places = torch.searchsorted(present, wider.items.contiguous()).clamp(max=self.width - 1)
        is_present = present.gather(1, places) == wider.items
        columns = torch.arange(wider.width, device=places.device).where(~is_present, wider.width - 1)
        added = wider.select(columns.sort().values[:, : wider.width - self.width])
        both = NeighbourTable(*(torch.cat(halves, dim=1) for halves in zip(self, added, strict=True)))
        return both.select(both.scores.argsort(dim=1, stable=True))


class Candidates:
    """The distinct pairs of a table. Elsewhere, a "pair" is a position in this list.

    Attributes:
        table: the neighbours.
        n_left: how many items the left table has, or None for one collection.
        first, second, scores: `[M]`, each pair's items and score.
        listed: `[N, k]`, the pair that each entry of the table belongs to.
    """

    def __init__(self, table: NeighbourTable, n_left: int | None = None) -> None:
        self.table, self.n_left, self.n_items = table, n_left, len(table.items)
        self.owners = torch.arange(self.n_items, device=table.items.device)[:, None]
        self._keys, self.listed = self._key(self.owners, table.items).unique(return_inverse=True)
        self.first, self.second = self._keys // self.n_items, self._keys % self.n_items
        self.scores = table.scores.new_empty(len(self._keys))
        self.scores.scatter_reduce_(
            0, self.listed.flatten(), table.scores.flatten(), "amin", include_self=False
        )

    def __len__(self) -> int:
        return len(self._keys)

    def find(self, items: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
        """The pair that each two items make, and whether they are a candidate at all."""
        keys = self._key(items, others)
        pairs = torch.searchsorted(self._keys, keys).clamp(max=len(self) - 1)
        return pairs, self._keys[pairs] == keys

    def positions(self, pairs: Tensor | slice) -> Tensor:
        """`[B, 2]`: the pairs as users see them, each item by its position in its own table."""
        return torch.stack([self.first[pairs], self.second[pairs] - (self.n_left or 0)], dim=1)

    def _key(self, items: Tensor, others: Tensor) -> Tensor:
        return torch.minimum(items, others) * self.n_items + torch.maximum(items, others)
