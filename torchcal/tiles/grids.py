"""The bins of a score histogram. Bin `i` is `[edges[i − 1], edges[i])`, and both end bins are open."""

import numpy as np
import torch
from torch import Tensor

from .._core.precision import widen


class Grid:
    """Any increasing float64 edges, found by binary search."""

    def __init__(self, edges: Tensor) -> None:
        self.edges = edges

    def __len__(self) -> int:
        return len(self.edges) + 1

    def bins(self, keys: Tensor) -> Tensor:
        """Each key's bin. It may overwrite `keys`."""
        return torch.bucketize(keys.double().contiguous(), self.edges, right=True, out_int32=True)


def sampled_grid(sample: Tensor) -> Grid:
    """Bins as dense as a sample of the keys, whatever their distribution, and even ones around them."""
    sample = sample.double().nan_to_num(posinf=0.0, neginf=0.0)
    low, high = (float(bound) for bound in sample.aminmax())
    even = torch.linspace(
        2 * low - high, 2 * high - low, len(sample), dtype=sample.dtype, device=sample.device
    )
    # Edges on both sides of each sampled key give a common value a bin to itself.
    above = widen(sample, 1) + torch.finfo(torch.float32).tiny
    return Grid(torch.cat([widen(sample, -1), above, even]).unique())


class FloatGrid(Grid):
    """Edges at the float32 values whose last bits are zero, so that a key's bin is its leading bits.

    That costs one shift, and bins widen with the keys: a far outlier adds a few and coarsens little.
    """

    def __init__(self, low: float, high: float, max_bins: int, device: torch.device) -> None:
        self.low, self.high = float(np.float32(low)), float(np.float32(high))
        first, last = (int(np.float32(bound).view(np.int32)) for bound in (low, high))
        self.shift = ((last - first) // max_bins).bit_length()
        self.first = first >> self.shift
        leading = torch.arange(self.first + 1, (last >> self.shift) + 1, dtype=torch.int32, device=device)
        super().__init__((leading << self.shift).view(torch.float32).double())

    def bins(self, keys: Tensor) -> Tensor:
        bits = keys.float().clamp_(self.low, self.high).view(torch.int32)
        return bits.bitwise_right_shift_(self.shift).sub_(self.first)
