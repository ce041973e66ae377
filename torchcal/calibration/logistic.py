"""Logistic regression by Newton's method."""

import torch
from torch import Tensor

from .losses import nll_of_margins

_ROUNDING = 1e-12  # of a float64 sum, as a share
_MAX_STEPS = 100  # far more than Newton's method needs, unless the data is separated
_DAMPING = 1e-14  # keeps the Hessian invertible where features repeat
_LAST_GAIN, _NO_GAIN = 1e-9, 1e-13  # as shares of the loss: one more step ends it; nothing can be told
_ARMIJO_SHARE = 1 / 8  # of its predicted gain that a step must reach


def fit_logistic(
    features: Tensor, targets: Tensor, weights: Tensor, ridge: float | Tensor = 0.0
) -> tuple[Tensor, Tensor]:
    """Minimise the weighted NLL of `sigmoid(features @ slopes + intercept)`.

    Args:
        features: `[N, F]`, on any scale.
        targets: `[N]` booleans.
        weights: `[N]`.
        ridge: the precision of a Gaussian prior on the slopes of the standardised features, or one a
            feature.

    Returns:
        The `[F]` slopes and the intercept, in float64.
    """
    features, weights = features.double(), weights.double()
    total = weights.sum()
    weights = weights / total
    mean = weights @ features
    centred = features - mean
    spread = (weights @ centred.square()).sqrt()
    # A constant feature varies by rounding alone, and must get no slope.
    scale = (1 / spread).where(spread > _ROUNDING * mean.abs(), 0.0)
    signs = 2 * targets.double() - 1
    design = torch.cat([(centred * scale).T, torch.ones_like(signs)[None]]) * signs
    penalty = torch.cat([ridge * torch.ones_like(mean) / total, mean.new_zeros(1)])

    def loss_at(theta: Tensor) -> float:
        return float(weights @ nll_of_margins(theta @ design) + penalty @ theta.square() / 2)

    theta = torch.cat([torch.zeros_like(mean), (weights @ targets.double()).logit(_ROUNDING)[None]])
    loss = first_loss = loss_at(theta)
    for _ in range(_MAX_STEPS):
        errors = torch.sigmoid(-theta @ design)
        gradient = penalty * theta - design @ (weights * errors)
        hessian = (design * (weights * errors * (1 - errors))) @ design.T
        step = torch.linalg.solve(hessian + (penalty + _DAMPING * first_loss).diag(), gradient)
        gain = float(gradient @ step)
        if gain < _LAST_GAIN * loss + _NO_GAIN * first_loss:
            theta = theta - step
            break
        while (trial := loss_at(theta - step)) > loss - _ARMIJO_SHARE * gain and gain > _NO_GAIN * loss:
            step, gain = step / 2, gain / 2
        theta, loss = theta - step, trial
    slopes = theta[:-1] * scale
    return slopes, theta[-1] - slopes @ mean
