"""Our ECE beside torchmetrics'."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.types import Numbers
from ..errors import warn
from .calibration import equal_width_bins, expected_calibration_error, top_label

_AGREEMENT = 1e-9  # well above the rounding of float64 sums
_NUDGE = 1e-12  # off a bin's edge, and far too little to show in an ECE


class CrossCheck(NamedTuple):
    torchcal: float
    torchmetrics: float
    difference: float


def cross_check(probabilities: Numbers, targets: Numbers, n_bins: int = 10) -> CrossCheck:
    """The ECE of `[N]` or `[N, C]` probabilities by torchcal and by torchmetrics, and the gap between.

    torchmetrics' bins are `[lower, upper)`, with one more for 1.0, so values on an edge can give a
    gap. That is no fault. It warns only of a gap that remains once they are moved into our bins.
    """
    confidence, correct = top_label(probabilities, targets)
    confidence = confidence.double()
    ours = expected_calibration_error(confidence, correct, n_bins)
    theirs = _torchmetrics_ece(confidence, correct, n_bins)
    if abs(ours - theirs) > _AGREEMENT:
        bins = equal_width_bins(confidence, n_bins).double()
        inside = confidence.clamp(bins / n_bins + _NUDGE, (bins + 1) / n_bins - _NUDGE)
        if abs(ours - _torchmetrics_ece(inside, correct, n_bins)) > _AGREEMENT:
            warn(f"ECE is {ours} here and {theirs} in torchmetrics: they disagree beyond the bin edges")
    return CrossCheck(ours, theirs, abs(ours - theirs))


def _torchmetrics_ece(confidence: Tensor, correct: Tensor, n_bins: int) -> float:
    from torchmetrics.functional.classification import binary_calibration_error

    # Only its binary path keeps float64.
    with torch.device(confidence.device):
        return float(binary_calibration_error(confidence, correct.long(), int(n_bins), validate_args=False))
