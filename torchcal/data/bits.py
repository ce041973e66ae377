"""Binary codes, as bits or packed eight to a byte."""

import math

import torch
from torch import Tensor

_BITS_A_BYTE = 8


def as_bits(codes: Tensor, n_bits: int | None) -> Tensor:
    """`[B, bits]` zeros and ones, from booleans, 0/1, −1/1, or signed or unsigned bytes.

    Args:
        codes: `[B, D]` floats.
        n_bits: of earlier codes, if any. It settles what the values cannot, such as a row of zeros.
    """
    is_packed = n_bits == _BITS_A_BYTE * codes.shape[1]
    if not torch.compiler.is_compiling():
        known = codes.nan_to_num(0.0, 0.0, 0.0)
        is_byte = (known == known.round()) & (known >= -128) & (known <= 255)
        are_bytes, are_bits = torch.stack([is_byte.all(), (known.abs() <= 1).all()]).tolist()
        if not are_bytes:
            raise ValueError('score="hamming" needs bits or packed bytes, but got other numbers: pass x > 0')
        is_packed |= not are_bits
    bits = codes > 0
    if is_packed:
        shifts = torch.arange(_BITS_A_BYTE - 1, -1, -1, device=codes.device)  # as numpy.packbits orders them
        bits = (codes.long()[:, :, None] >> shifts & 1).flatten(1)
    return bits.to(codes.dtype).where(codes.isfinite().all(1, keepdim=True), math.nan)
