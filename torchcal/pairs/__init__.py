"""Pairs: are these two the same?"""

from .siamese import CalibratedSiamese, PairPrediction

__all__ = ["CalibratedSiamese", "PairPrediction"]
