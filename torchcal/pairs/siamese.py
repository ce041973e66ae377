"""Pairs: are these two the same?"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor

from .._core.checks import check_choice, check_flag, check_rate, one_rate, optional_rate
from .._core.chunks import by_rows
from .._core.types import Copies, Embed, Encoder, Inputs, ProcessGroup, ScoreFunction, Unpack
from ..calibration.rule import with_fallback
from ..calibration.solvers import Objective
from ..calibration.temperature import TemperatureScaling
from ..data.batches import Batch, data_of
from ..data.copies import check_copies
from ..data.samples import AnySample, Items, JudgedPairs, Pairs, take, without_unlabelled
from ..metrics.report import Report
from ..scores.choice import PairScore, pair_score
from ..scores.clusters import Clusters
from ..scores.custom import Custom, NetworkLogit
from ..scores.fitting import Fitting
from ..tiles.tally import tally_all_pairs
from ..wrapper import Wrapper, exportable
from .evidence import check_labels, evidence_of_items, evidence_of_pairs, sort_items
from .head import DIFFERENT, SAME, PairHead
from .logits import fit_scaling, rule_for_tiles
from .reading import read_listed_pairs
from .report import PairSetting, pair_report, tally_listed_pairs


@exportable
class PairPrediction(NamedTuple):
    score: Tensor
    """`[B]`; larger means less alike."""
    probability: Tensor
    """`[B]`, that the two are the same."""
    match: Tensor
    """`[B]`, true where the set is exactly {same}."""
    prediction_set: Tensor
    """`[B, 2]` booleans: different, same. Both true means undecided."""


class CalibratedSiamese(Wrapper, saved_as="CalibratedSiamese"):
    """Calibrated probabilities, and decisions with stated error rates, for pairs.

    Args:
        encoder: the network, or None where inputs are embeddings.
        score: `"euclidean"`, `"cosine"`, `"dot"`, `"learned"`, `"absdiff"` or a function of two `[B, D]`
            batches; `"probability"` or `"logit"` where `encoder(x1, x2)` returns one.
        alpha: the error rate.
        miss_rate: the share of matching pairs that may be called different; `alpha` by default.
        false_match_rate: the share of non-matching pairs that may be called same; `alpha` by default.
        new_classes: make the rates hold for classes that calibration never saw.
        clusters: make them hold in each of this many regions of the embedding space.
        side: whose cluster decides: `"query"` (x1), `"search"` (x2) or `"both"`.
        objective: what the temperature minimises, `"nll"` or `"brier"`.
        prior: the share of matches expected in use; by default, their share in calibration.
        embed: the name of the method that embeds a batch, or a function `(encoder, x) -> [B, D]`.
        unpack: turns a batch into `(x, labels)` or `(x1, x2, same)`.

    >>> labels = torch.arange(200) // 10
    >>> x = 10 * torch.eye(20)[labels] + torch.randn(200, 20)
    >>> model = CalibratedSiamese(alpha=0.05).calibrate(x, labels)
    >>> model(x[[0, 0]], x[[0, 199]]).match
    tensor([ True, False])
    """

    score: str
    alpha: float
    miss_rate: float | None
    false_match_rate: float | None
    new_classes: bool
    side: str
    prior: float | None
    share: float  # of matches among the calibration pairs

    def __init__(
        self,
        encoder: Encoder | None = None,
        *,
        score: PairScore | ScoreFunction = "euclidean",
        alpha: float = 0.1,
        miss_rate: float | None = None,
        false_match_rate: float | None = None,
        new_classes: bool = False,
        clusters: int = 0,
        side: str = "both",
        objective: Objective = "nll",
        prior: float | None = None,
        copies: Copies = "cautious",
        embed: Embed | None = None,
        embed_query: Embed | None = None,
        unpack: Unpack | None = None,
    ) -> None:
        super().__init__(encoder, embed, embed_query, unpack)
        self.scorer = pair_score(score)
        self.clusters = Clusters(clusters)
        self.fitting = Fitting(self.scorer, self.clusters, bool(new_classes), check_copies(copies))
        self._fix(
            score=score if isinstance(score, str) else "callable",
            alpha=check_rate(alpha, "alpha"),
            miss_rate=optional_rate(miss_rate, "miss_rate"),
            false_match_rate=optional_rate(false_match_rate, "false_match_rate"),
            new_classes=check_flag(new_classes, "new_classes"),
            clusters=self.clusters.count,
            side=check_choice(side, "side", ("query", "search", "both")),
            objective=objective,
            prior=optional_rate(prior, "prior"),
            copies=copies,
        )
        if callable(score):
            self.staleness.watch("score", score)
        self._judges_pairs = isinstance(self.scorer, NetworkLogit)
        if self._judges_pairs and (encoder is None or clusters or callable(embed)):
            raise ValueError(
                f"score={score!r} needs an encoder that judges pairs, and takes no clusters or embed function"
            )
        self.scaling = TemperatureScaling(bias=True, objective=objective).requires_grad_(False)
        self.head = PairHead(alpha, max(1, clusters), *self._rates(None))
        self._declare(share=0.5)
        self.follow_encoder()

    def fit(
        self,
        x: Any = None,
        labels: Any = None,
        same: Any = None,
        *,
        x1: Any = None,
        x2: Any = None,
        process_group: ProcessGroup | None = None,
    ) -> Self:
        """Learn the score and the clusters, if there are any to learn. It never trains the encoder.

        It takes reference data that `calibrate` will not see, usually the training set, in the same forms.
        Clusters alone need no labels.
        """
        data = data_of(x, x1, labels, x2, same)
        if not self.fitting.is_needed:
            self.embedder.check_form(data)
            return self
        with self._learning():
            reference = cast(Items | Pairs, self._read(data, process_group))
            self.fitting.fit(reference, process_group)
            self.embedder.dimension = reference[0].shape[1]
            self.head.clear()
        return self

    def calibrate(
        self,
        x: Any = None,
        labels: Any = None,
        same: Any = None,
        *,
        x1: Any = None,
        x2: Any = None,
        process_group: ProcessGroup | None = None,
    ) -> Self:
        """Fit the temperature and set the thresholds, on data that the encoder was not trained on.

        It takes `(x, labels)` for every pair of the items, `(x1, x2, same)` for listed pairs, or one
        iterable of such batches. `process_group` names the ranks that each pass a shard of the data.
        """
        with self._learning() as encoder_changed:
            if encoder_changed:
                self.fitting.forget()
            sample = self._read(data_of(x, x1, labels, x2, same), process_group)
            sample = without_unlabelled(sample) if isinstance(sample, Items) else sample
            check_labels(sample)
            if self.fitting.fitted:
                self.embedder.check_dimension(sample[0])
            unseen = self.fitting.unseen(sample, process_group)
            sample = unseen.sample if unseen.counted.all() else take(unseen.sample, unseen.counted)
            check_labels(sample, " once copies are counted once and a share is set aside for fit")
            self.embedder.dimension = None if self._judges_pairs else sample[0].shape[1]
            if isinstance(sample, Items):
                evidence = evidence_of_items(
                    sample, self.scorer, self.clusters, self.new_classes, process_group
                )
            else:
                evidence = evidence_of_pairs(
                    sample, *self._score_listed(sample), self.scorer, self.clusters.count
                )
            fit_scaling(self.scaling, evidence, self.clusters.count)
            self.share = evidence.share
            self.head.adopt(evidence)
            self.head.warn_once(self._rates(None))
        return self

    def refresh(self) -> None:
        if "encoder" in self.staleness.check():
            with self._learning():
                self.fitting.forget()
                self.head.clear()

    @property
    def calibrated(self) -> bool:
        return self.head.calibrated

    def forward(self, x1: Inputs, x2: Inputs, alpha: float | None = None) -> PairPrediction:
        """Judge `B` pairs. `alpha` overrides both error rates."""
        score, sides = self._score_inputs(x1, x2)
        if alpha is not None and not torch.compiler.is_compiling():
            self.head.warn_once(self._rates(alpha))
        logit, sets = self._decide(score, sides, self._rates(alpha))
        if self.staleness.suspects():
            sets = torch.ones_like(sets)
        return PairPrediction(score, logit.sigmoid(), ~sets[:, DIFFERENT], sets)

    def p_values(self, x1: Inputs, x2: Inputs) -> Tensor:
        """`[B, 2]` in float64, for "different" and "same". `p_values(...) > alpha` is the raw set."""
        score, sides = self._score_inputs(x1, x2)
        self.staleness.refuse("p_values")
        return reduce(
            torch.maximum, (self.head.pair_p_values(score, clusters) for clusters in _or_pooled(sides))
        )

    def threshold(
        self,
        *,
        miss_rate: float | None = None,
        false_match_rate: float | None = None,
        guaranteed: bool = True,
    ) -> float | Tensor:
        """The score up to which to accept a pair, at one of the two rates; with clusters `[K]`.

        Raises `ValueError` where the data cannot back the rate. `guaranteed=False` gives the plain
        empirical threshold.
        """
        self._require_calibration()
        self.staleness.refuse("threshold", thorough=True)
        of_misses, rate = one_rate(miss_rate, false_match_rate)
        thresholds = self.head.accept_threshold(SAME if of_misses else DIFFERENT, rate, guaranteed)
        return thresholds if self.clusters.count else float(thresholds)

    def cluster_of(self, x: Any) -> Tensor:
        """`[B]`: each item's cluster."""
        if not self.fitting.fitted:
            self._require_calibration()
        return self.clusters(self.scorer.features(self._embed(x, query=False)))

    @torch.no_grad()
    def evaluate(
        self,
        x: Any = None,
        labels: Any = None,
        same: Any = None,
        *,
        x1: Any = None,
        x2: Any = None,
        alpha: float | None = None,
        process_group: ProcessGroup | None = None,
    ) -> Report:
        """Measure calibration and error rates on test data, given as for `calibrate`."""
        self._require_calibration()
        self.staleness.warn_if_stale()
        sample, rates = self._read(data_of(x, x1, labels, x2, same), process_group), self._rates(alpha)
        sample = without_unlabelled(sample) if isinstance(sample, Items) else sample
        check_labels(sample)
        thresholds = self.head.signed_thresholds(rates) * self.head.tails.new_tensor([-1, 1])
        setting = PairSetting(
            rates,
            thresholds,
            self.clusters.count,
            self.prior or self.share,
            self.new_classes,
            self._judges_pairs,
        )
        if not isinstance(sample, Items):
            score, sides = self._score_listed(sample)
            tally = tally_listed_pairs(
                score, *self._decide(score, sides, rates), sample.same, len(sides) or 1
            )
            return pair_report(tally, None, torch.cat(sides or [sample.same]), setting)
        self.embedder.check_dimension(sample.embeddings)
        items = sort_items(sample, self.scorer, self.clusters, self.new_classes, n_tables=1)
        n_sides = bool(self.clusters.count) * (1 + (self.side == "both"))
        rule = rule_for_tiles(self._logit, float(self.scaling.temperature.max()), thresholds, n_sides)
        tally = tally_all_pairs(*items[:3], rule, items.weights, process_group)
        return pair_report(tally, items.labels, items.clusters, setting)

    def _rates(self, alpha: float | None) -> tuple[float, float]:
        if alpha is not None:
            return check_rate(alpha, "alpha"), float(alpha)
        return self.false_match_rate or self.alpha, self.miss_rate or self.alpha

    def _score_inputs(self, x1: Inputs, x2: Inputs) -> tuple[Tensor, list[Tensor]]:
        self._require_calibration()
        if isinstance(self.scorer, NetworkLogit):
            return self.scorer.of_outputs(self._encode(self.embedder.pair_outputs, x1, x2)), []
        return self._score(*self._encode(self.embedder.pair_embeddings, x1, x2))

    def _score_listed(self, pairs: Pairs | JudgedPairs) -> tuple[Tensor, list[Tensor]]:
        if isinstance(pairs, Pairs):
            score, sides = self._score(pairs.first, pairs.second)
        else:
            score, sides = cast(NetworkLogit, self.scorer).of_outputs(pairs.outputs), []
        if score.isnan().any():
            cause = ' or outside [0, 1], which needs score="logit"' if self.score == "probability" else ""
            raise ValueError(f"the score of {int(score.isnan().sum())} pairs is NaN{cause}")
        return score, sides

    def _score(self, first: Tensor, second: Tensor) -> tuple[Tensor, list[Tensor]]:
        """`[B]` scores, and the `[B]` clusters of each side that decides; none without clustering."""
        first, second = (
            self.scorer.features(self.embedder.check_dimension(first)),
            self.scorer.features(second),
        )
        sides = {"query": [first], "search": [second], "both": [first, second]}[self.side]
        scores = by_rows(self.scorer, first, second)
        return scores, [self.clusters(side) for side in sides if self.clusters.count]

    def _logit(self, score: Tensor, sides: list[Tensor]) -> Tensor:
        logits = [self.scaling(-score, clusters) for clusters in _or_pooled(sides)]
        logit = logits[0] if len(logits) == 1 else (logits[0] + logits[1]) / 2
        return logit if self.prior is None else logit + (_log_odds(self.prior) - _log_odds(self.share))

    def _decide(
        self, score: Tensor, sides: list[Tensor], rates: tuple[float, float]
    ) -> tuple[Tensor, Tensor]:
        """`[B]` logits and `[B, 2]` sets."""
        logit, limits = self._logit(score, sides), self.head.signed_thresholds(rates)
        limit = reduce(torch.maximum, (limits[clusters] for clusters in sides)) if sides else limits
        kept = ~(torch.stack([-score, score], dim=1) > limit)
        return logit, with_fallback(kept, torch.stack([-logit, logit], dim=1))

    def _read_batch(self, batch: Batch, n_before: int) -> AnySample:
        if len(batch.parts) != 3:
            if self._judges_pairs:
                raise ValueError(
                    f"score={self.score!r} has no embeddings to pair up: pass listed pairs (x1, x2, same)"
                )
            return self.embedder.items_of(batch, n_before)
        if self.new_classes:
            raise ValueError(
                "new_classes=True needs (x, labels): listed pairs do not say what their classes are"
            )
        try:
            return read_listed_pairs(self.embedder, batch, n_before, self._judges_pairs)
        except (ValueError, RuntimeError) as error:
            error.add_note("Three parts are read as (x1, x2, same). For other batches, pass unpack=.")
            raise

    def _unsaved_arguments(self) -> dict[str, Any]:
        function = {"score": self.scorer.function} if isinstance(self.scorer, Custom) else {}
        return super()._unsaved_arguments() | function


def _or_pooled(sides: list[Tensor]) -> Sequence[Tensor | None]:
    return sides if sides else (None,)


def _log_odds(probability: float) -> float:
    return math.log(probability / (1 - probability))
