"""Functions of bare tensors, with no state."""

from .calibration.class_scores import class_scores

__all__ = ["class_scores"]
