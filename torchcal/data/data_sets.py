"""Data that comes an item at a time: a torch or Hugging Face data set, or a list of `(x, label)` rows."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from .inputs import is_instance_of, is_single_item

_ROWS_A_BATCH = 256


def is_data_set(source: Any) -> bool:
    if isinstance(source, Dataset) and not isinstance(source, IterableDataset):
        return True
    return _is_hugging_face(source) or (isinstance(source, list) and len(source) > 0 and _is_row(source[0]))


def batches_of_data_set(source: Any) -> Iterator[Any]:
    """Batches as a `DataLoader` would make them, which also carry texts, images and missing labels."""
    if _is_hugging_face(source):
        yield from source.iter(_ROWS_A_BATCH)
        return
    for start in range(0, len(source), _ROWS_A_BATCH):
        yield _collate([source[i] for i in range(start, min(len(source), start + _ROWS_A_BATCH))])


def _is_hugging_face(source: Any) -> bool:
    return any(is_instance_of(source, "datasets", name) for name in ("Dataset", "IterableDataset"))


def _is_row(entry: Any) -> bool:
    """`(x, label)` or `(x1, x2, same)`. A list of two texts is a batch, and a tuple of two is a row."""
    if not isinstance(entry, tuple | list) or len(entry) not in (2, 3):
        return False
    first, last = entry[0], entry[-1]
    if isinstance(last, str):
        return len(entry) == 2 and (isinstance(entry, tuple) or not isinstance(first, str))
    if last is None:
        return is_single_item(first)
    return not isinstance(first, int | float) and (np.isscalar(last) or getattr(last, "ndim", None) == 0)


def _collate(rows: Sequence[Any], is_outermost: bool = True) -> Any:
    first = rows[0]
    if isinstance(first, Mapping):
        return {name: _collate([row[name] for row in rows], is_outermost=False) for name in first}
    if isinstance(first, tuple) or (is_outermost and _is_row(first)):
        return [_collate(column, is_outermost=False) for column in zip(*rows, strict=True)]
    is_numeric = all(isinstance(row, Tensor | np.ndarray | np.number | int | float) for row in rows)
    is_ragged = is_numeric and len({np.shape(row) for row in rows}) > 1
    return torch.utils.data.default_collate(list(rows)) if is_numeric and not is_ragged else list(rows)
