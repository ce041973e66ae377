"""Arithmetic that keeps its precision whatever the device and the user's global settings."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .chunks import by_rows

_FULL_PRECISION = ("none", "ieee")
# Below this many multiplications, setting oneDNN up costs more than it saves.
_ONEDNN_WORK, _ONEDNN_ROWS = 2**23, 8
_OTHER_ROUNDINGS = 16  # in an energy besides its sum of products: centring, scaling and the added lengths
_ENCODER_ROUNDINGS = 16  # by which the batch around an item can move its embedding
_TIE = 2.0**-21  # four float32 roundings


def at_least_float32(values: Tensor) -> Tensor:
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def float64_device(device: torch.device) -> torch.device:
    """Where to keep statistics for `device`: Apple's MPS has no float64."""
    return torch.device("cpu") if device.type == "mps" else device


def inner_products(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T` for `[M, D]` and `[N, D]`, in the full precision of their dtype.

    Where TF32 or bfloat16 products are switched on it multiplies in float64, which they leave alone.
    Switching them off would change a global under other threads' feet.
    """
    if left.dtype == torch.float64 or torch.compiler.is_compiling() or _precision_is_lowered(left.device):
        return (left.double() @ right.double().T).to(left.dtype)
    with without_autocast(left.device):
        return _float32_products(left, right)


def _float32_products(left: Tensor, right: Tensor) -> Tensor:
    large = left.numel() * len(right) >= _ONEDNN_WORK and min(len(left), len(right)) >= _ONEDNN_ROWS
    if large and left.is_cpu and torch.backends.mkldnn.is_available():
        # A 1 × 1 convolution is the public way to oneDNN, twice as fast as `torch.mm` on AMD processors.
        image = left.contiguous()[None, :, None, :].permute(0, 3, 1, 2)
        product = torch.mkldnn_convolution(image, right[:, :, None, None], None, (0, 0), (1, 1), (1, 1), 1)
        return product[0, :, :, 0].T
    if left.is_cpu and len(right) == 1:  # MKL's matrix-vector product takes longer than two columns
        return (left @ right.repeat(2, 1).T)[:, :1]
    return left @ right.T


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    if device.type in ("cpu", "cuda", "xpu") and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def _precision_is_lowered(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.backends.cuda.matmul.fp32_precision not in _FULL_PRECISION
    onednn = torch.backends.mkldnn
    return any(op.fp32_precision not in _FULL_PRECISION for op in (onednn.matmul, onednn.conv))  # type: ignore[attr-defined]


def squared_distances(left: Tensor, right: Tensor) -> Tensor:
    """`[M, N]` by matrix product, which cancels unless the rows are centred."""
    return inner_products(left * -2, right) + left.square().sum(1, keepdim=True) + right.square().sum(1)


def encoder_noise(dtype: torch.dtype) -> float:
    """How far a network may move an embedding between batches, as a share of its length, squared."""
    return (_ENCODER_ROUNDINGS * torch.finfo(dtype).eps) ** 2


def widen(scores: Tensor, direction: int | Tensor) -> Tensor:
    """Move scores up (+1) or down (−1) by a few float32 roundings, so that a tie stays a tie."""
    scores = scores.double()
    return scores * (1 + _TIE * direction * scores.sign())


def squared_norms(vectors: Tensor) -> Tensor:
    """The rows' squared lengths in float64, without a float64 copy of the whole matrix."""
    lengths = by_rows(lambda chunk: torch.linalg.vector_norm(chunk, dim=1, dtype=torch.float64), vectors)
    return lengths.square()


def exact_ratio(counts: Tensor, total: int) -> Tensor:
    """`counts / total` in float64, rounded once.

    CUDA divides by a Python number through its reciprocal, which can put a p-value just under its true value.
    """
    counts = counts.double()
    return counts / counts.new_full((), total)


def rounding_bound(dimension: int, dtype: torch.dtype) -> float:
    """The worst error of an energy by matrix product, as a share of the sizes of its terms."""
    return (dimension + _OTHER_ROUNDINGS) * torch.finfo(dtype).eps / 2
