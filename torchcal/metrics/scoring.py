"""Proper scoring rules, and the measures of prediction sets."""

from torch import Tensor

from .._core.conversion import as_probabilities, as_targets, as_tensor, as_weights
from .._core.types import Numbers
from ..calibration.losses import nll_of_logits, squared_errors


def _mean(values: Tensor, weights: Numbers | None) -> float:
    weights = as_weights(weights, len(values), values.device)
    if weights is None:
        return float(values.double().mean())
    return float(weights @ values.double().where(weights > 0, 0.0) / weights.sum())


def brier_score(probabilities: Numbers, targets: Numbers, *, weights: Numbers | None = None) -> float:
    """The mean squared error of `[N]` probabilities, or of `[N, C]` ones summed over the classes."""
    probabilities = as_probabilities(probabilities).double()
    targets = as_targets(targets, probabilities)
    return _mean(squared_errors(probabilities, targets), weights)


def negative_log_likelihood(
    probabilities: Numbers, targets: Numbers, *, weights: Numbers | None = None
) -> float:
    """The mean of `−log` of the target's probability, in nats, for `[N]` or `[N, C]` probabilities."""
    probabilities = as_probabilities(probabilities)
    targets = as_targets(targets, probabilities)
    if probabilities.ndim == 1:
        return -_mean(probabilities.double().log().where(targets, (-probabilities.double()).log1p()), weights)
    return -_mean(probabilities.gather(1, targets[:, None])[:, 0].double().log(), weights)


def logit_nll(logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> float:
    """`negative_log_likelihood` from logits, which stays finite where a probability would round to 0."""
    return _mean(nll_of_logits(logits.double() if logits.ndim == 1 else logits, targets), weights)


def _as_sets(prediction_sets: Numbers) -> Tensor:
    sets = as_tensor(prediction_sets, "prediction_sets")
    if sets.ndim != 2 or not sets.numel() or (sets != sets.bool()).any():
        raise ValueError(
            f"prediction_sets must be booleans of shape [N, C], but got shape {list(sets.shape)}"
        )
    return sets.bool()


def coverage(prediction_sets: Numbers, targets: Numbers, *, weights: Numbers | None = None) -> float:
    """The share of `[N, C]` boolean sets that hold their `[N]` targets."""
    sets = _as_sets(prediction_sets)
    return _mean(sets.gather(1, as_targets(targets, sets)[:, None])[:, 0], weights)


def set_size(prediction_sets: Numbers, *, weights: Numbers | None = None) -> float:
    """The mean number of labels in `[N, C]` boolean sets."""
    return _mean(_as_sets(prediction_sets).sum(1), weights)
