"""Quantiles of the Beta distribution, which torch lacks."""

from functools import cache
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from .._core.chunks import in_chunks, rows_per_chunk

_NODES = 32  # of the quadrature, which integrate a Beta's tail to float64's precision
_MAX_STEPS = 100  # far more than Newton's method takes
_TOLERANCE = 1e-5  # of the last step, in standard deviations. The error after it is about its square
_NEARLY_ONE = 1 - 1e-13  # the density's logarithm must stay finite
# Over this many standard deviations plus this many counts, the density has fallen by e^-30.
_REACH_IN_SPREADS, _REACH_IN_COUNTS = 8, 25


def clopper_pearson(k: Tensor, n: Tensor, delta: float) -> Tensor:
    """The `1 − delta` quantile of Beta(`k + 1`, `n − k`), or 1 where `k = n`.

    Args:
        k: `[M]` counts of events, in float64.
        n: `[M]` counts of trials.
        delta: the chance that the true rate lies above the result.
    """

    def quantile(a: Tensor, b: Tensor) -> Tensor:
        # Integrating the smaller tail keeps its relative precision.
        return _upper_quantile(a, b, delta) if delta <= 0.5 else 1 - _upper_quantile(b, a, 1 - delta)

    size = rows_per_chunk(2 * _NODES, k.device)
    return in_chunks(quantile, size, k + 1, (n - k).clamp(min=1)).where(k < n, 1.0)


@cache
def _quadrature() -> tuple[np.ndarray, np.ndarray]:
    return np.polynomial.legendre.leggauss(_NODES)


def _upper_quantile(a: Tensor, b: Tensor, tail: float) -> Tensor:
    """Newton's method on the log of the upper tail, which is concave, integrated by quadrature."""
    nodes, weights = (torch.from_numpy(array).to(a) for array in _quadrature())
    log_beta = a.lgamma() + b.lgamma() - (a + b).lgamma()
    mean = a / (a + b)
    spread = (mean * (1 - mean) / (a + b + 1)).sqrt()
    reach = _REACH_IN_SPREADS * spread + _REACH_IN_COUNTS / (a + b)

    def density(x: Tensor) -> Tensor:
        return ((a - 1) * x.log() + (b - 1) * (-x).log1p() - log_beta).exp()

    x = torch.minimum(mean - NormalDist().inv_cdf(tail) * spread, (1 + mean) / 2)
    for _ in range(_MAX_STEPS):
        half_width = torch.minimum(reach, 1 - x) / 2
        mass = weights @ density(x + half_width * (1 + nodes[:, None])) * half_width
        step = (mass / tail).log() * mass / density(x)
        x = torch.minimum(x + step, (1 + x) / 2).clamp(max=_NEARLY_ONE)
        has_settled = step.abs() < _TOLERANCE * torch.minimum(spread, 1 - x)
        if (has_settled | (x == _NEARLY_ONE)).all():
            break
    return x
