"""Few-shot classes: which class is it?"""

from .classifier import CalibratedClassifier, ClassPrediction
from .transductive import TransductiveClassifier, TransductivePrediction

__all__ = ["CalibratedClassifier", "ClassPrediction", "TransductiveClassifier", "TransductivePrediction"]
