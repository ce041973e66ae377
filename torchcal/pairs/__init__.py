"""Pairs: are these two the same?"""

from .decision import PairPrediction
from .report import PairReport
from .scores import CalibratedScores
from .siamese import CalibratedSiamese

__all__ = ["CalibratedScores", "CalibratedSiamese", "PairPrediction", "PairReport"]
