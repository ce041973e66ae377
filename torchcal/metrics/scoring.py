"""Proper scoring rules, and the measures of verification and of prediction sets."""

import math

import torch
from torch import Tensor

from .._core.conversion import as_flags, as_predictions, as_probabilities, as_targets, as_tensor, as_weights
from .._core.grouping import running_sum, sum_by
from .._core.sorting import dense_ranks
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


def balance(same: Tensor, weights: Tensor) -> Tensor:
    """Rescale weights so that matches and non-matches weigh a half each."""
    totals = sum_by(same.long(), weights, 2)
    if not (totals > 0).all():
        raise ValueError("both matching and non-matching pairs are needed, but one kind is missing")
    return weights / (2 * totals[same.long()])


def _trials(
    values: Numbers, name: str, same: Numbers, weights: Numbers | None
) -> tuple[Tensor, Tensor, Tensor]:
    values = as_predictions(values, name).double()
    if values.ndim != 1 or values.isnan().any():
        raise ValueError(f"{name} must have shape [N] and hold no NaN, but have shape {list(values.shape)}")
    same = as_flags(same, "same", len(values), values.device)
    weights = as_weights(weights, len(values), values.device)
    return values, same, balance(same, torch.ones_like(values) if weights is None else weights)


def cllr(log_likelihood_ratios: Numbers, same: Numbers, *, weights: Numbers | None = None) -> float:
    """The cost of `[N]` natural-log likelihood ratios, in bits: 0 is perfect, and 1 tells nothing.

    It is the NLL with matches and non-matches weighted equally, so rare matches cannot flatter it.
    """
    return logit_nll(*_trials(log_likelihood_ratios, "log_likelihood_ratios", same, weights)) / math.log(2)


def equal_error_rate(scores: Numbers, same: Numbers, *, weights: Numbers | None = None) -> float:
    """The rate at which misses equal false matches, for `[N]` scores where larger means less alike.

    >>> equal_error_rate([1, 2, 3, 4], [1, 0, 1, 0])
    0.5
    """
    scores, same, weights = _trials(scores, "scores", same, weights)
    ranks, n_ranks = dense_ranks(scores)
    accepted = 2 * running_sum(sum_by(2 * (ranks + 1) + same, weights, 2 * n_ranks + 2).view(-1, 2))
    false_matches, excess = accepted[:, 0], accepted.sum(1) - 1  # of false matches over misses
    after = int((excess < 0).sum())
    share = excess[after - 1] / (excess[after - 1] - excess[after])
    return float(torch.lerp(false_matches[after - 1], false_matches[after], share))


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
