"""The conformal score of each class, by a classifier's method."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..calibration.class_scores import scores_of_classes, uniform_shares
from ..calibration.rule import with_fallback
from ..scores.geometric import Geometric

_SOFTMAX_ROUNDING = 2.0**-21  # a few of float32's, beside 1


class SetScores(NamedTuple):
    method: str
    randomize: bool
    seed: int
    scorer: Geometric

    def of(self, energies: Tensor, probabilities: Tensor, columns: Tensor | None = None) -> Tensor:
        """`[B, C]`, or `[B, 1]` of only those columns."""
        if self.method == "distance":
            energies = energies if columns is None else energies.gather(1, columns)
            return self.scorer.score_of(energies.detach())
        probabilities = probabilities.detach()
        is_random = self.randomize and self.method != "lac"
        shares = uniform_shares(probabilities, self.seed) if is_random else 1.0
        return scores_of_classes(probabilities, self.method, shares, columns)


def past_rounding(scores: Tensor, rounding: Tensor) -> Tensor:
    """The largest that `1 − probability` could be, if each float32 logit were off by `rounding`."""
    odds_factor = (2 * rounding.double()).exp()
    scores = scores.double()
    raised = scores * odds_factor / (scores * odds_factor + 1 - scores)
    return raised.nan_to_num(1.0) + _SOFTMAX_ROUNDING


def never_empty(sets: Tensor, logits: Tensor) -> Tensor:
    """`with_fallback`. A CPU finds the few empty sets first, since its `argmax` is slow."""
    if not sets.is_cpu or torch.compiler.is_compiling():
        return with_fallback(sets, logits)
    empty = (sets.view(torch.uint8).amax(1) == 0).nonzero()[:, 0]
    sets[empty, logits[empty].argmax(1)] = True
    return sets
