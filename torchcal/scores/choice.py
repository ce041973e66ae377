"""The score that a wrapper's `score` argument names."""

from typing import Literal

from .._core.checks import check_choice
from .._core.types import ScoreFunction
from .base import Score
from .custom import Custom, NetworkLogit, NetworkProbability
from .geometric import Cosine, Dot, Euclidean, Geometric
from .learned import AbsDiff, Learned

SearchScore = Literal["euclidean", "cosine", "dot", "hamming", "learned"]
"""The scores that a neighbour index can serve."""
PairScore = Literal[SearchScore, "absdiff", "probability", "logit"]

_GEOMETRIC: dict[str, type[Geometric]] = {
    "euclidean": Euclidean,
    "cosine": Cosine,
    "dot": Dot,
    "learned": Learned,
}
_ALL: dict[str, type[Score]] = {
    **_GEOMETRIC,
    "absdiff": AbsDiff,
    "probability": NetworkProbability,
    "logit": NetworkLogit,
}


def search_score(score: SearchScore) -> Geometric:
    return _GEOMETRIC[check_choice(score, "score", _GEOMETRIC)]()


def pair_score(score: PairScore | ScoreFunction) -> Score:
    return Custom(score) if callable(score) else _ALL[check_choice(score, "score", _ALL)]()
