"""Each candidate's probability of being a match, learned from the judge's answers so far.

No guarantee rests on these probabilities. They only decide where the answers are best spent.
"""

import torch
from torch import Tensor

from .._core.grouping import sum_by
from .._core.precision import without_autocast
from ..calibration.logistic import fit_logistic
from .candidates import Candidates
from .context import DISTANCE_FLOOR, describe, relative_distances
from .judging import SAME, UNKNOWN

# Before any answer, the logit rises with the features' mean.
_PRIOR_SLOPE, _PRIOR_INTERCEPT = 3.0, -1.0
# The precision of a Gaussian prior on each feature's own slope, and on the slope of their mean.
_RIDGE, _RIDGE_OF_MEAN = 0.7, 0.05
# Two made-up answers, this far above and below the mean, keep the fit sane when all real ones agree.
_ANCHOR, _ANCHOR_WEIGHT = 2.0, 0.5

# An answer also speaks for the pairs between the nearest items to its own two.
_NEARBY_ITEMS = 32
_NEARBY_VARIANCE = 12.0  # of the logit, between one such block of pairs and another
_NEARBY_REACH = 1.5  # in units of the pairs' own distance
_LEAST_INFORMATION = 0.1  # in one answer; without it, a few surprises would overshoot
_MOST_SURPRISES = 256  # the answers that the fit foresaw best correct nothing


class Ranking:
    """A logistic fit on the pairs' context, corrected near the answers that it got wrong."""

    def __init__(self, candidates: Candidates) -> None:
        self.candidates = candidates
        self.features = describe(candidates)
        self.listed_distances, self.distances = relative_distances(candidates)

    def logits(self, answers: Tensor) -> Tensor:
        """`[M]` log odds of a match. Judged pairs get the fit's opinion too, not their answer."""
        judged = (answers != UNKNOWN).nonzero()[:, 0]
        if not len(judged):
            return _PRIOR_SLOPE * self.features.mean(0) + _PRIOR_INTERCEPT
        same = answers[judged] == SAME
        logits = self._fit(judged, same)
        # Two tables have no distances within a table, and gain nothing from the correction.
        return logits if self.candidates.n_left else self._correct_nearby(logits, judged, same)

    def _fit(self, judged: Tensor, same: Tensor) -> Tensor:
        anchors = self.features.new_tensor([_ANCHOR, -_ANCHOR]).expand(len(self.features), -1)
        features = torch.cat([self.features[:, judged], anchors], dim=1).double()
        features = torch.cat([features, features.mean(0, keepdim=True)])
        targets = torch.cat([same, same.new_tensor([True, False])])
        weights = torch.ones_like(features[0])
        weights[-2:] = _ANCHOR_WEIGHT

        # The solver standardises by the judged pairs, but the prior is about all candidates' spread.
        ridge = features.new_tensor([_RIDGE] * len(self.features) + [_RIDGE_OF_MEAN])
        slopes, intercept = fit_logistic(features.T, targets, weights, ridge / features.var(1))
        slopes = (slopes[:-1] + slopes[-1] / len(self.features)).float()
        with without_autocast(slopes.device):
            return torch.addmv(intercept.float(), self.features.T, slopes)

    def _correct_nearby(self, logits: Tensor, judged: Tensor, same: Tensor) -> Tensor:
        """Two similar groups make a block of false pairs that all look right. One answer marks them all.

        This is one Newton step for each pair's own offset, on the answers weighted by their nearness.
        """
        expected = logits[judged].sigmoid()
        surprises = same.float() - expected
        kept = surprises.abs().topk(min(len(judged), _MOST_SURPRISES)).indices
        information = (expected * (1 - expected)).clamp(min=_LEAST_INFORMATION)
        pairs, nearness = self._nearby(judged[kept])

        def spread(values: Tensor) -> Tensor:
            return sum_by(pairs.flatten(), (nearness * values[kept, None, None]).flatten(), len(logits))

        return logits + spread(surprises) / (spread(information) + 1 / _NEARBY_VARIANCE)

    def _nearby(self, judged: Tensor) -> tuple[Tensor, Tensor]:
        """`[J, n, n]` pairs between the surroundings of each judged pair's items, and their nearness."""
        firsts, from_first = self._surroundings(self.candidates.first[judged])
        seconds, from_second = self._surroundings(self.candidates.second[judged])
        pairs, exists = self.candidates.find(firsts[:, :, None], seconds[:, None, :])
        detour = from_first[:, :, None] + from_second[:, None, :]
        length = (self.distances[pairs] + self.distances[judged, None, None]) / 2 + DISTANCE_FLOOR
        return pairs, (-detour / (_NEARBY_REACH * length)).exp() * exists

    def _surroundings(self, items: Tensor) -> tuple[Tensor, Tensor]:
        """Each item with its nearest neighbours, and their distances from it."""
        neighbours = self.candidates.table.items[items, :_NEARBY_ITEMS]
        distances = self.listed_distances[items, :_NEARBY_ITEMS]
        return torch.cat([items[:, None], neighbours], dim=1), torch.nn.functional.pad(distances, (1, 0))
