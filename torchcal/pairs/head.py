"""The conformal head for the two hypotheses about a pair."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..calibration.head import ConformalHead
from ..calibration.rule import strictly_below
from ..calibration.shortfall import in_groups, too_little_data
from ..errors import warn
from ..tiles.histogram import PairSample

DIFFERENT, SAME = 0, 1
_RATE_NAMES = ("false match rate", "miss rate")


class Evidence(NamedTuple):
    """What pairs are calibrated on."""

    sample: PairSample
    reserves: Tensor  # [tables, 2]
    units: list[tuple[int, str]]  # for each hypothesis, how many of what it takes to back a rate

    @property
    def share(self) -> float:
        """Of matches among the pairs."""
        return float(self.sample.weight[self.sample.same].sum() / self.sample.weight.sum())


class PairHead(ConformalHead, saved_as="PairHead"):
    """Tests "same" on the score and "different" on the negated score, in each cluster.

    Its groups are laid out as `[sides, K, 2]`. Only listed pairs judged by both clusters have two sides.
    """

    units: list[tuple[int, str]]

    def __init__(self, alpha: float, n_clusters: int, false_match_rate: float, miss_rate: float) -> None:
        super().__init__(alpha)
        self.n_clusters = n_clusters
        self.usual_rates = (false_match_rate, miss_rate)
        self._declare(units=[])

    def adopt(self, evidence: Evidence) -> None:
        sample = evidence.sample
        signed = sample.bound.where(sample.same, -sample.bound)
        self.units = evidence.units
        self.assign(signed, 2 * sample.table + sample.same, sample.weight, evidence.reserves.flatten())

    def signed_thresholds(self, rates: tuple[float, ...]) -> Tensor:
        """`[K, 2]`: the largest `−score` that keeps "different", and the largest score that keeps "same"."""
        return self._by_cluster(self.thresholds(*rates))

    def pair_p_values(self, score: Tensor, clusters: Tensor | None) -> Tensor:
        """`[B, 2]` for `[B]` scores in `[B]` clusters."""
        groups = torch.arange(len(self.lengths), device=score.device).view(-1, self.n_clusters, 2)
        signed = torch.stack([-score, score], dim=1)
        by_side = [
            self.table.p_values(signed, side if clusters is None else side[clusters]) for side in groups
        ]
        return torch.stack(by_side).amax(0)

    def accept_threshold(self, kind: int, rate: float, guaranteed: bool) -> Tensor:
        """`[K]` scores up to which a pair can be accepted, at this rate of one kind of error."""
        thresholds = self._by_cluster(
            self.thresholds(rate) if guaranteed else self.empirical_thresholds(rate)
        )[:, kind]
        if guaranteed and (shortfall := self._shortfall(kind, rate)):
            if thresholds.isposinf().all():
                raise ValueError(f"{shortfall}. guaranteed=False gives the empirical threshold")
            warn(f"{shortfall}. Their thresholds are infinite")
        return thresholds.clone() if kind == SAME else strictly_below(-thresholds)

    def warn_once(self, rates: tuple[float, ...]) -> None:
        """Say what more data would back these rates, if they need any."""
        kinds = (SAME, DIFFERENT) if self.first_use(rates) else ()
        if shortfalls := [*filter(None, (self._shortfall(kind, rates[kind]) for kind in kinds))]:
            warn(f"{'; '.join(shortfalls)}. Until then, sets keep the label that cannot be ruled out")

    def _by_cluster(self, thresholds: Tensor) -> Tensor:
        by_side = thresholds.view(-1, self.n_clusters, 2)
        return by_side[0] if len(by_side) == 1 else by_side.amax(0)

    def _shortfall(self, kind: int, rate: float) -> str | None:
        growth = self.growth_needed(rate, slice(kind, None, 2))
        if not growth:
            return None
        count, name = self.units[kind]
        n_short = int(self.signed_thresholds((rate,))[:, kind].isposinf().sum())
        where = in_groups(n_short, self.n_clusters, "clusters")
        return too_little_data(
            f"a {_RATE_NAMES[kind]} of {rate:g}", name, count, count * max(growth), where, exact=False
        )
