"""What the walk over pairs asks of a score."""

from typing import Protocol

from torch import Tensor

from .grids import Grid


class Tiles(Protocol):
    grid: Grid

    def keys(self, rows: slice, columns: slice, rounding: int = 0) -> Tensor:
        """`[R, C]`. See `scores_of` for `rounding`."""

    def over(self, features: Tensor) -> "Tiles":
        """The tiles of other items, with the same keys and the same grid."""

    def scores_of(self, keys: Tensor, rounding: int = 0) -> Tensor:
        """With `rounding` +1 (or −1) both here and in `keys`, never below (above) the exact scores."""

    def keys_of(self, scores: Tensor, rounding: int) -> Tensor:
        """Thresholds as keys, moved up or down by enough that tied pairs stay on one side."""


class Geometry(Protocol):
    """A score that rises with the energy `|a − b|² + offset(a) + offset(b)`."""

    def split(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        """`[N, D]` vectors and their `[N]` offsets, if any."""

    def score_of(self, energy: Tensor) -> Tensor: ...

    def energy_of(self, score: Tensor) -> Tensor: ...
