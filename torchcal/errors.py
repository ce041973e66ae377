"""The warning category, and how torchcal raises it."""

import sys
import traceback
import warnings
from types import FrameType


class CalibrationWarning(UserWarning):
    """The data cannot back what was asked of it, or bends an assumption of a guarantee."""


def warn(message: str) -> None:
    """Warn at the user's own line, however deep the call went."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("torchcal", "torch", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, CalibrationWarning, stacklevel=level)


def missing_extra(feature: str, extra: str) -> ImportError:
    return ImportError(f'{feature} needs an extra: in the torchcal clone, run pip install ".[{extra}]"')


def called_from(package: str) -> bool:
    """Whether that package is among the callers, for an error that can name it."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__", "").startswith(package) for frame, _ in frames)
