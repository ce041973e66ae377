"""Quantiles of the Beta distribution, which torch lacks."""

from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor


def clopper_pearson(k: Tensor, n: Tensor, delta: float) -> Tensor:
    """The `1 − delta` quantile of Beta(`k + 1`, `n − k`), or 1 where `k = n`.

    Args:
        k: `[M]` counts of events, in float64.
        n: `[M]` counts of trials.
        delta: the chance that the true rate lies above the result.
    """
    a, b = k + 1, (n - k).clamp(min=1)
    parts = zip(a.split(2**13), b.split(2**13), strict=True)
    # Integrating the smaller tail keeps its relative precision.
    bounds = [_upper(a, b, delta) if delta <= 0.5 else 1 - _upper(b, a, 1 - delta) for a, b in parts]
    return torch.cat(bounds).where(k < n, 1.0)


def _upper(a: Tensor, b: Tensor, tail: float) -> Tensor:
    """Newton's method on the log of the upper tail, which is concave, integrated by quadrature."""
    nodes, weights = (torch.from_numpy(part).to(a) for part in np.polynomial.legendre.leggauss(32))
    log_beta = a.lgamma() + b.lgamma() - (a + b).lgamma()
    mean = a / (a + b)
    spread = (mean * (1 - mean) / (a + b + 1)).sqrt()
    reach = 8 * spread + 25 / (a + b)  # the density has fallen by e^-30 over this distance

    def density(x: Tensor) -> Tensor:
        return ((a - 1) * x.log() + (b - 1) * (-x).log1p() - log_beta).exp()

    x = torch.minimum(mean - NormalDist().inv_cdf(tail) * spread, (1 + mean) / 2)
    for _ in range(100):
        half = torch.minimum(reach, 1 - x) / 2
        mass = weights @ density(x + half * (1 + nodes[:, None])) * half
        step = (mass / tail).log() * mass / density(x)
        x = torch.minimum(x + step, (1 + x) / 2).clamp(max=1 - 1e-13)
        if ((step.abs() < 1e-5 * torch.minimum(spread, 1 - x)) | (x == 1 - 1e-13)).all():
            break
    return x
