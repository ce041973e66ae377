"""A Triton kernel that multiplies a tile of pairs and counts its bins, and never stores a key."""

import triton
import triton.language as tl


@triton.jit
def count_bins(  # type: ignore[no-untyped-def]
    left, right, counts, n_rows, n_columns, width, low, high, shift, first, n_bins,
    LANES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Add the bins of `left.T @ right` to `[LANES, n_bins]` counts, as `FloatGrid.bins` would find them.

    `left` is `[width, n_rows]` and `right` is `[width, n_columns]`, both contiguous.
    """
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_column = rows[:, None] < n_rows, columns[None, :] < n_columns
    keys = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, width, DEPTH):
        steps = start + tl.arange(0, DEPTH)
        a = tl.load(left + steps[None, :] * n_rows + rows[:, None], is_row & (steps[None, :] < width), 0.0)
        b = tl.load(
            right + steps[:, None] * n_columns + columns[None, :], is_column & (steps[:, None] < width), 0.0
        )
        keys = tl.dot(a, b, keys, input_precision="ieee")  # the rounding allowance is float32's

    bits = tl.minimum(tl.maximum(keys, low), high).to(tl.int32, bitcast=True)
    lane = (tl.program_id(0) + tl.program_id(1) * tl.num_programs(0)) % LANES
    tl.atomic_add(counts + lane * n_bins + (bits >> shift) - first, 1, is_row & is_column, sem="relaxed")
