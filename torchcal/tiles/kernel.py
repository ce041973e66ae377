"""A Triton kernel that multiplies a tile of pairs and counts its bins, and never stores a key."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["shift", "first", "n_bins"])
def count_bins(  # type: ignore[no-untyped-def]
    left, right, starts, stops, counts, n_rows, n_columns, width, low, high, shift, first, n_bins,
    LANES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Add the bins of `left.T @ right` to `[LANES, n_bins]` counts, as `FloatGrid.bins` would find them.

    `left` is `[width, n_rows]` and `right` is `[width, n_columns]`, both contiguous and of whole blocks. A
    row counts only in the columns from its entry of `starts` up to that of `stops`.
    """
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    leftmost = tl.program_id(1) * COLUMNS
    columns = leftmost + tl.arange(0, COLUMNS)
    row_starts = tl.load(starts + rows)
    row_stops = tl.load(stops + rows)
    if (tl.min(row_starts) < leftmost + COLUMNS) & (tl.max(row_stops) > leftmost):
        keys = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, width, DEPTH):
            steps = start + tl.arange(0, DEPTH)
            across, down = steps[None, :], steps[:, None]
            a = tl.load(left + across * n_rows + rows[:, None], across < width, 0.0)
            b = tl.load(right + down * n_columns + columns[None, :], down < width, 0.0)
            keys = tl.dot(a, b, keys, input_precision="ieee")  # the rounding allowance is float32's

        bits = tl.minimum(tl.maximum(keys, low), high).to(tl.int32, bitcast=True)
        lane = (tl.program_id(0) + tl.program_id(1) * tl.num_programs(0)) % LANES
        is_counted = (columns[None, :] >= row_starts[:, None]) & (columns[None, :] < row_stops[:, None])
        tl.atomic_add(counts + lane * n_bins + (bits >> shift) - first, 1, is_counted, sem="relaxed")
