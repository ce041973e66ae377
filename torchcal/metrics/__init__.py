"""Measures of calibration, verification and prediction sets. Each function returns a float."""

from typing import TYPE_CHECKING, Any

from .calibration import (
    classwise_calibration_error,
    expected_calibration_error,
    maximum_calibration_error,
    rms_calibration_error,
)
from .crosscheck import cross_check
from .scoring import brier_score, coverage, negative_log_likelihood, set_size
from .verification import cllr, equal_error_rate, minimum_cllr, minimum_detection_cost, top_calibration_error

if TYPE_CHECKING:
    from .streaming import CalibrationError

__all__ = [
    "CalibrationError",
    "brier_score",
    "classwise_calibration_error",
    "cllr",
    "coverage",
    "cross_check",
    "equal_error_rate",
    "expected_calibration_error",
    "maximum_calibration_error",
    "minimum_cllr",
    "minimum_detection_cost",
    "negative_log_likelihood",
    "rms_calibration_error",
    "set_size",
    "top_calibration_error",
]


def __getattr__(name: str) -> Any:
    if name == "CalibrationError":  # importing torchmetrics loads Matplotlib
        from .streaming import CalibrationError

        return CalibrationError
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
