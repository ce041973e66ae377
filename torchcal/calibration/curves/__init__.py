"""From a score to a probability: `sigmoid(bias − g(score) / temperature)`, with a rising curve `g`."""

from .fitting import CurveFit, CurveName, check_curve, fit_curve
from .levels import Levels, levels_of

__all__ = ["CurveFit", "CurveName", "Levels", "check_curve", "fit_curve", "levels_of"]
