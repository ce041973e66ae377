"""What a gallery asks of an index."""

from typing import Protocol

from torch import Tensor


class Index(Protocol):
    """Proposes neighbours among fixed `[N, D]` points. The gallery then scores them exactly."""

    def search(self, queries: Tensor, k: int) -> Tensor:
        """`[B, at least k]` rows for `[B, D]` queries, in no set order, with −1 where it found too few."""
