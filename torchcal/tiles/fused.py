"""Count a whole tile's bins with one GPU kernel, where that is possible and pays."""

import math
from functools import cache

import torch
from torch import Tensor

from .grids import FloatGrid
from .products import ProductTiles
from .protocols import Tiles

_FEWEST_ITEMS = 2**15  # with fewer, compiling the kernel once takes longer than it ever saves
_LANES = 128  # copies of the histogram: additions to one address wait for each other, and these fit the cache
_BLOCK = {"ROWS": 64, "COLUMNS": 64, "DEPTH": 16, "num_warps": 4, "num_stages": 3}  # measured on an H100


def fused_counts(tiles: Tiles, rows: slice, columns: slice, rounding: int) -> Tensor | None:
    """How many of a rectangle's pairs fall in each bin; None where the caller has to bin the keys itself."""
    if not (isinstance(tiles, ProductTiles) and isinstance(tiles.grid, FloatGrid)):
        return None
    operand = tiles.operand
    suits = operand.is_cuda and operand.dtype == torch.float32 and len(operand) >= _FEWEST_ITEMS
    if not (suits and _kernel_runs(operand.device)):
        return None
    return count_products(*tiles.factors(rows, columns, rounding), tiles.grid)


def count_products(left: Tensor, right: Tensor, grid: FloatGrid) -> Tensor:
    """`grid.bins(left @ right.T).bincount()`, for float32 CUDA tensors."""
    from .kernel import count_bins

    counts = left.new_zeros(_LANES, len(grid), dtype=torch.int32)
    blocks = math.ceil(len(left) / _BLOCK["ROWS"]), math.ceil(len(right) / _BLOCK["COLUMNS"])
    shape, bins = (
        (len(left), len(right), left.shape[1]),
        (grid.low, grid.high, grid.shift, grid.first, len(grid)),
    )
    with torch.cuda.device(left.device):
        count_bins[blocks](left.T.contiguous(), right.T.contiguous(), counts, *shape, *bins, _LANES, **_BLOCK)
    return counts.sum(0)


@cache
def _kernel_runs(device: torch.device) -> bool:
    """Triton is missing on some systems, and needs a C compiler and a recent card on the others."""
    ones = torch.ones(1, 1, dtype=torch.float32, device=device)
    try:
        return int(count_products(ones, ones, FloatGrid(1, 2, 1, device)).sum()) == 1
    except Exception:  # it raises many kinds, and the plain path gives the same counts
        return False
