"""One id or source for each item, and a quick way to find a few among many."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._core.types import Label


class Column(NamedTuple):
    """Integers, or Python objects, which NumPy can only search quickly by their hashes."""

    values: np.ndarray
    hashes: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Column":
        return cls(values, _hashes_of(values.tolist()))

    def joined(self, values: np.ndarray) -> "Column":
        return Column(*map(np.concatenate, zip(self, Column.of(values), strict=True)))

    def selected(self, rows: np.ndarray) -> "Column":
        return Column(self.values[rows], self.hashes[rows])

    def find(self, names: Sequence[Label]) -> tuple[np.ndarray, np.ndarray]:
        """The rows that hold one of the distinct `names`, and for each that name's place among them."""
        (rows,) = np.isin(self.hashes, _hashes_of(names), kind="sort").nonzero()
        place_of = {name: place for place, name in enumerate(names)}
        places = np.array([place_of.get(value, -1) for value in self.values[rows].tolist()], dtype=np.int64)
        return rows[places >= 0], places[places >= 0]


def _hashes_of(values: Sequence[Label | None]) -> np.ndarray:
    return np.fromiter(map(hash, values), np.int64, len(values))
