"""The walk over the upper triangle of the pair matrix."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.progress import progress
from .._core.types import ProcessGroup
from ..data.ranks import place_of

_CPU_TILE = 512, 1024
_SHARED_GPU_HEIGHT = 2048


class Block(NamedTuple):
    """A rectangle's pairs of one kind. `mask` picks them out where it holds other pairs too."""

    rows: slice
    columns: slice
    same: bool
    mask: Tensor | None


def tile_shape(device: torch.device) -> tuple[int, int]:
    """On a CPU a tile should stay in the cache; on a GPU it should outlast its kernels' launches."""
    if device.type != "cuda":
        return _CPU_TILE
    free, _ = torch.cuda.mem_get_info(device)
    side = 1 << min(13, max(9, (free // 256).bit_length() // 2))
    return side // 2, side


def walk(labels: Tensor, group: ProcessGroup | None = None) -> Iterator[Block]:
    """Visit each unordered pair once. The ranks of a process group take turns at the strips of rows.

    Args:
        labels: `[N]` classes, sorted, so that matching pairs lie along the diagonal.
        group: a `torch.distributed` process group, or None.
    """
    n = len(labels)
    rank, n_ranks = place_of(group)
    height, width = tile_shape(labels.device)
    if n_ranks > 1 and labels.is_cuda:
        height = _SHARED_GPU_HEIGHT  # ranks must agree on the strips, though their free memory differs
    class_ends = torch.searchsorted(labels, labels, right=True).numpy(force=True)
    # Strips get shorter, so turns go there and back: 0, 1, 1, 0.
    tops = [
        top for i, top in enumerate(range(0, n, height)) if rank in (i % (2 * n_ranks), ~i % (2 * n_ranks))
    ]
    with progress(sum(height * (n - top) for top in tops), "scoring pairs", rank == 0) as bar:
        for top in tops:
            rows = slice(top, min(top + height, n))
            # Whole tiles from the right-hand end, so that few shapes ever occur.
            starts = [top, *reversed(range(n - width, top, -width))] if n - top > width else [top]
            for left, right in zip(starts, [*starts[1:], n], strict=True):
                yield from _blocks(rows, slice(left, right), labels, class_ends)
            bar.update(height * (n - top))


def _blocks(rows: slice, columns: slice, labels: Tensor, class_ends: np.ndarray) -> Iterator[Block]:
    """Split a tile by kind. Only tiles that a class boundary crosses need masks."""
    first_end, last_end = int(class_ends[rows.start]), int(class_ends[rows.stop - 1])
    if columns.start >= last_end:
        yield Block(rows, columns, False, None)
        return
    if columns.start >= rows.stop and columns.stop <= first_end:
        yield Block(rows, columns, True, None)
        return
    if columns.stop > first_end:
        yield Block(rows, columns, False, labels[rows, None] < labels[columns])
    near = slice(columns.start, min(columns.stop, last_end))
    yield Block(rows, near, True, (labels[rows, None] == labels[near]).triu_(rows.start - near.start + 1))
