"""Convert, slice and move what an encoder is fed."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.chunks import rows_per_chunk
from .._core.conversion import as_tensor

_LARGEST_FACTOR = 2**62  # of a hash's odd multipliers, which must fit int64


def as_input(x: Any) -> Any:
    """A tensor where `x` holds numbers, a dict of inputs, or else a list, such as of strings."""
    if isinstance(x, Tensor):
        return x
    if isinstance(x, Mapping):
        return {name: as_input(value) for name, value in x.items()}
    if is_single_item(x):
        return [x]
    if not hasattr(x, "__len__"):
        raise TypeError(f"a batch must be a tensor, an array, a dict or a list, but got {type(x).__name__}")
    if isinstance(x, Sequence):
        x = list(x)
        if x and isinstance(x[0], Tensor):
            return torch.stack(x)
        if not x or not isinstance(x[0], int | float | list | tuple | np.ndarray):
            return x
    array = np.asanyarray(x)
    if array.dtype.kind == "O" and array.size and isinstance(array.flat[0], int | float | list | np.ndarray):
        array = np.array(array.tolist())  # a pandas column of vectors, or a frame of nullable numbers
    return array.tolist() if array.dtype.kind in "UOT" else as_tensor(array, "a batch")


def length_of(x: Any) -> int:
    if isinstance(x, dict):
        return length_of(next(iter(x.values()), []))
    if isinstance(x, Tensor) and not x.ndim:
        raise ValueError("a batch needs a first dimension, but got a scalar")
    return x.shape[0] if isinstance(x, Tensor) else len(x)


def rows_of(x: Any, rows: slice) -> Any:
    return {name: rows_of(value, rows) for name, value in x.items()} if isinstance(x, dict) else x[rows]


def moved(x: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
    """`x` on `device`, with its floats in `dtype`."""
    if isinstance(x, dict):
        return {name: moved(value, device, dtype) for name, value in x.items()}
    if isinstance(x, Tensor):
        return x.to(device, dtype if x.is_floating_point() else None)
    return x


def item_hashes(x: Any) -> np.ndarray:
    """`[B]` integers that are equal for equal items."""
    if isinstance(x, dict):
        return np.sum([item_hashes(value) for value in x.values()], axis=0)
    if not isinstance(x, Tensor):
        return np.array([hash(item) if isinstance(item, str) else id(item) for item in x], dtype=np.int64)
    rows = x.detach().reshape(len(x), -1)
    factors = np.random.default_rng(0).integers(_LARGEST_FACTOR, size=rows.shape[1]) | 1
    chunks = rows.split(rows_per_chunk(rows.shape[1], torch.device("cpu")))
    return np.concatenate([chunk.float().numpy(force=True).view(np.int32) @ factors for chunk in chunks])


def repeated(x: Any, times: int) -> Any:
    """A batch of one as a longer one."""
    if isinstance(x, dict):
        return {name: repeated(value, times) for name, value in x.items()}
    return x.expand(times, *x.shape[1:]) if isinstance(x, Tensor) else x * times


def is_single_item(x: Any) -> bool:
    """Whether it is a text, a path or an image, which can be no batch."""
    return isinstance(x, str | os.PathLike) or is_instance_of(x, "PIL", "Image")


def is_instance_of(value: Any, package: str, name: str) -> bool:
    return any(cls.__name__ == name and cls.__module__.startswith(package) for cls in type(value).__mro__)
