"""The curve that does not bend."""

from torch import Tensor

from .levels import Levels
from .shape import Line


class Straight:
    is_smooth = True

    def knots(self, levels: Levels) -> Tensor:
        return levels.score[:0]

    def pieces(self, levels: Levels, knots: Tensor, line: Line, unit_weight: float) -> Tensor:
        return knots.new_tensor([[0.0, 1.0, 0.0]])
