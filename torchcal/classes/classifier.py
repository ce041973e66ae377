"""Few-shot: which class?"""

import math
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from .._core.checks import check_choice, check_count, check_flag
from .._core.chunks import in_chunks
from .._core.grouping import permutation
from .._core.outliers import outlier_fences
from .._core.precision import widen
from .._core.types import Batches, Copies, Embed, Encoder, Inputs, Label, Labels, ProcessGroup, Unpack
from ..calibration.class_scores import METHODS, Method, scores_of_classes, uniform_shares
from ..calibration.head import ConformalHead
from ..calibration.rule import not_above, with_fallback
from ..calibration.temperature import TemperatureScaling
from ..data.batches import data_of
from ..data.copies import check_copies
from ..data.inputs import as_input, length_of
from ..data.labels import NO_CLASS, as_labels
from ..data.samples import labels_of
from ..errors import warn
from ..gallery.enrolment import Enrolment, Queries
from ..gallery.gallery import Gallery
from ..gallery.inputs import EnrolledInputs
from ..metrics.report import Report
from ..scores.choice import SearchScore, search_score
from ..scores.clusters import Clusters
from ..scores.fitting import Fitting
from ..wrapper import Wrapper, exportable
from .queries import check_entries, enrolled_queries, queries_to_evaluate
from .report import class_report
from .support import Support

_TEMPERATURE_SHARE, _MAX_TEMPERATURE_ENTRIES = 1 / 4, 2**24
MAX_GROUPS = 2**20


@exportable
class ClassPrediction(NamedTuple):
    probability: Tensor
    """`[B, C]`, with columns in the order of `.classes`."""
    prediction_set: Tensor
    """`[B, C]` booleans; never empty."""


class CalibratedClassifier(Wrapper, saved_as="CalibratedClassifier"):
    """Class probabilities, and sets of classes with a stated error rate, from a few examples of each.

    Args:
        encoder: the network, or None where inputs are embeddings.
        score: `"euclidean"`, `"cosine"`, `"dot"` or `"learned"`.
        method: `"lac"`, `"aps"`, `"raps"` or `"saps"` (see `functional.class_scores`), or `"distance"`,
            which keeps the classes within a radius.
        alpha: the error rate.
        per_class: make it hold for each class.
        clusters: make it hold in each of this many regions of the queries' embedding space.
        randomize: False makes APS, RAPS and SAPS deterministic, at the price of larger sets.
        seed: of their randomisation.
        copies: `"real"` says that repeated rows occur as often in use. By default rates hold either way.
        embed: the name of the method that embeds a batch, or a function `(encoder, x) -> [B, D]`.
        embed_query: the same for queries, where they are embedded another way.
        unpack: turns a batch into `(x, labels)`.

    >>> labels = torch.arange(300) % 3
    >>> x = 20 * torch.eye(3)[labels] + torch.randn(300, 3)
    >>> model = CalibratedClassifier().enroll(x[:3], ["a", "b", "c"])
    >>> model.calibrate(x[3:-1], ["abc"[label] for label in labels[3:-1]])(x[-1:]).prediction_set
    tensor([[False, False,  True]])
    """

    method: str
    alpha: float
    per_class: bool
    randomize: bool
    seed: int
    _support: Support
    level: float
    """The error rate in force: `alpha`, until `update` moves it."""

    def __init__(
        self,
        encoder: Encoder | None = None,
        *,
        score: SearchScore = "euclidean",
        method: Method | Literal["distance"] = "lac",
        alpha: float = 0.1,
        per_class: bool = False,
        clusters: int = 0,
        randomize: bool = True,
        seed: int = 0,
        copies: Copies = "cautious",
        embed: Embed | None = None,
        embed_query: Embed | None = None,
        unpack: Unpack | None = None,
    ) -> None:
        super().__init__(encoder, embed, embed_query, unpack)
        self.scorer = search_score(score)
        self.clusters = Clusters(clusters)
        self.fitting = Fitting(self.scorer, self.clusters, new_classes=False, copies=check_copies(copies))
        self.gallery = Gallery(self.scorer)
        self.enrolment = Enrolment(self.embedder, self.fitting, self.gallery)
        self.scaling = TemperatureScaling().requires_grad_(False)
        self.head = ConformalHead(alpha)
        self.enrolled_head = ConformalHead(alpha)
        self._fix(
            score=score,
            method=check_choice(method, "method", (*METHODS, "distance")),
            alpha=self.head.alpha,
            per_class=check_flag(per_class, "per_class"),
            clusters=self.clusters.count,
            randomize=check_flag(randomize, "randomize"),
            seed=check_count(seed, "seed", 0),
            copies=copies,
        )
        self._declare(level=self.alpha)
        if method != "distance":
            self.staleness.watch("temperature", self.scaling)
        self.follow_encoder()

    def fit(
        self, x: Inputs | Batches, labels: Labels | None = None, *, process_group: ProcessGroup | None = None
    ) -> Self:
        """Learn the score and the clusters, if there are any to learn. It never trains the encoder.

        Args:
            x: reference data that `calibrate` will not see, usually the training set: a batch, or an
                iterable of `(x, labels)` batches.
            labels: `[N]`, where `x` is one batch. Clusters alone need none.
            process_group: the `torch.distributed` ranks that each pass a shard of the data.
        """
        data = data_of(x, labels)
        if not self.fitting.is_needed:
            self.embedder.check_form(data)
            return self
        with self._learning() as encoder_changed:
            self.enrolment.fit(self._read_items(data, process_group), process_group, encoder_changed)
            self._follow_gallery()
        return self

    def enroll(
        self,
        x: Inputs | Batches,
        labels: Labels | None = None,
        append: bool = False,
        *,
        process_group: ProcessGroup | None = None,
    ) -> Self:
        """Set the items that queries are compared with, and bring any calibration up to date.

        Args:
            x: a batch, or an iterable of batches, each `x` or `(x, labels)`.
            labels: `[N]`, where `x` is one batch.
            append: add to the items already enrolled, instead of replacing them.
            process_group: the `torch.distributed` ranks that each pass a shard of the data.
        """
        data = data_of(x, labels)
        with self._learning(thorough=not append) as encoder_changed:
            items = self._read_items(data, process_group)
            labels_of(items)
            self.enrolment.enroll(items, EnrolledInputs(data, process_group), append, encoder_changed)
            self._follow_gallery()
        return self

    def refresh(self) -> None:
        if "encoder" in self.staleness.check():
            with self._learning():
                self.enrolment.catch_up()
                self._follow_gallery()

    def check_can_refresh(self) -> None:
        self.enrolment.require_inputs()

    def calibrate(
        self, x: Inputs | Batches, labels: Labels | None = None, *, process_group: ProcessGroup | None = None
    ) -> Self:
        """Calibrate on labelled queries that are not enrolled, and that the encoder was not trained on.

        Args:
            x: a batch, or an iterable of `(x, labels)` batches.
            labels: `[N]`, where `x` is one batch.
            process_group: the `torch.distributed` ranks that each pass a shard of the data.
        """
        self.enrolment.require_gallery()
        with self._learning() as encoder_changed:
            queries = self._read_items(data_of(x, labels), process_group, query=True)
            self.enrolment.keep_queries(queries, process_group, encoder_changed)
            if self._support.features is not self.gallery.features:  # a new score, or new weights
                self._derive()
            self._calibrate_on(self.enrolment.calibration_queries())
        return self

    @property
    def calibrated(self) -> bool:
        return self.head.calibrated

    @property
    def classes(self) -> list[Label]:
        """The enrolled labels, sorted: the columns of every result."""
        return list(self.gallery.classes or [])

    def forward(self, x: Inputs, alpha: float | None = None) -> ClassPrediction:
        """Classify `B` queries. `alpha` overrides the level in force."""
        features = self._features_of(x)
        if not torch.compiler.is_compiling():
            check_entries(len(features), len(self.classes))
            if alpha is not None:
                self._warn_if_unbacked(self.head.rate(alpha))
        probability, sets = in_chunks(lambda chunk: self._predict(chunk, alpha)[1:], self._chunk, features)
        return ClassPrediction(probability, torch.ones_like(sets) if self.staleness.suspects() else sets)

    @torch.no_grad()
    def p_values(self, x: Inputs) -> Tensor:
        """`[B, C]` in float64. `p_values(x) > alpha` is the raw set."""
        features = self._features_of(x)
        check_entries(len(features), len(self.classes))
        self.staleness.refuse("p_values")
        return in_chunks(self._p_values, self._chunk, features)

    @torch.no_grad()
    def enrolled_p_value(self, x: Inputs) -> Tensor:
        """`[B]`; small where the query's class seems not to be enrolled."""
        self.staleness.refuse("enrolled_p_value")
        return self.enrolled_head.p_values(self.gallery.search(self._features_of(x), 1).scores[:, 0])

    def update(self, x: Inputs | Batches, labels: Labels | None = None, gamma: float = 0.005) -> Self:
        """Adapt the level to drift, from queries whose labels have become known, in their order.

        Only the long-run share of misses is then held near `alpha`. It skips classes that are not enrolled.

        Args:
            x: a batch, or an iterable of `(x, labels)` batches.
            labels: `[B]`, where `x` is one batch.
            gamma: the step size.

        Reference:
            Gibbs and Candès, "Adaptive conformal inference under distribution shift", 2021.
        """
        self._require_calibration()
        if not 0 < gamma < math.inf:
            raise ValueError(f"gamma must be positive and finite, but got {gamma}")
        if labels is not None and not len(as_labels(labels)) and not length_of(as_input(x)):
            return self  # a stream may have no new label for a while
        self.staleness.refuse("update")
        with self.atomic():
            embeddings, codes, _ = enrolled_queries(
                self._read_items(data_of(x, labels), None, query=True), self.enrolment
            )
            p_values = in_chunks(
                self._p_values, self._chunk, self.scorer.features(embeddings), codes[:, None]
            )
            for p_value in p_values[:, 0].tolist():
                self.level += gamma * (self.alpha - (p_value <= self.level))
            self._set_level(self.level)
        return self

    @torch.no_grad()
    def evaluate(
        self,
        x: Inputs | Batches,
        labels: Labels | None = None,
        *,
        alpha: float | None = None,
        process_group: ProcessGroup | None = None,
    ) -> Report:
        """Measure probabilities and sets on those labelled test queries whose class is enrolled."""
        self._require_calibration()
        self.staleness.warn_if_stale()
        queries = self._read_items(data_of(x, labels), process_group, query=True)
        embeddings, codes, n_left_out = queries_to_evaluate(queries, self.enrolment)
        features = self.scorer.features(embeddings)
        logits, _, sets = in_chunks(lambda part: self._predict(part, alpha), self._chunk, features)
        promise = (
            "in the long run"
            if alpha is None and self.level != self.alpha
            else "on average over calibration sets"
        )
        scope = ["class"] * self.per_class + ["cluster"] * bool(self.clusters.count)
        promise += f", for each {' and '.join(scope)}" if scope else ""
        before = logits * self.scaling.temperature
        return class_report(
            logits, before, sets, codes, self.classes, self.head.rate(alpha), promise, n_left_out
        )

    def _calibrate_on(self, queries: Queries) -> None:
        rows = queries.counted & (queries.codes != NO_CLASS)
        features, codes = queries.features[rows], queries.codes[rows]
        n_groups = max(1, self.clusters.count) * (len(self.classes) if self.per_class else 1)
        if n_groups > MAX_GROUPS:
            raise ValueError(
                f"clusters by classes makes {n_groups:,} groups, over the limit of {MAX_GROUPS:,}"
            )
        self.enrolled_head.assign(
            self.scorer.bound(self.gallery.search(features, 1).scores[:, 0], 1, features)
        )

        # The temperature shapes the scores, so it must not see the queries that set their threshold.
        n_aside = min(round(_TEMPERATURE_SHARE * len(codes)), _MAX_TEMPERATURE_ENTRIES // len(self.classes))
        aside, rest = permutation(len(codes), self._device).tensor_split([n_aside])
        self._fit_temperature(
            in_chunks(self._support.class_energies, self._chunk, features[aside]), codes[aside]
        )
        if self.method != "distance":
            features, codes = features[rest], codes[rest]

        scores = in_chunks(lambda *part: self._scores(*part)[2], self._chunk, features, codes[:, None])
        groups = self._groups(features, codes[:, None]).expand_as(scores)
        self.head.assign(widen(scores[:, 0], 1), groups[:, 0], None, scores.new_ones(n_groups))
        self._set_level(self.alpha)
        self._warn_if_unbacked(self.alpha)

    def _fit_temperature(self, energies: Tensor, codes: Tensor) -> None:
        if min(energies.shape[0], energies.shape[1] - 1) < 1:
            self.scaling.assign(1.0, codes.new_zeros(()))
            return
        nearest = energies.amin(1)
        low, high = outlier_fences(nearest)  # one far outlier would flatten every probability
        rows = (nearest >= low) & (nearest <= high)
        logits = (nearest[:, None] - energies).float()[rows]
        self.scaling.assign(*self.scaling.optimum(logits, codes[rows], None))

    @property
    def _chunk(self) -> int:
        """How many queries to take at a time."""
        return max(32, (2**20 if self._device.type == "cpu" else 2**25) // len(self.gallery))

    def _scores(self, features: Tensor, columns: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """`[B, C]` logits and probabilities, and conformal scores of all classes or of `[B, 1]` columns."""
        energies = self._support.class_energies(features).nan_to_num(math.nan, math.nan, math.nan)
        logits = self.scaling(-energies)
        probabilities = logits.softmax(1)
        if self.method == "distance":
            scores = self.scorer.score_of(energies.detach())
            return logits, probabilities, scores if columns is None else scores.gather(1, columns)
        fixed = probabilities.detach()
        shares = uniform_shares(fixed, self.seed) if self.randomize and self.method != "lac" else 1.0
        return logits, probabilities, scores_of_classes(fixed, self.method, shares, columns)

    def _groups(self, features: Tensor, columns: Tensor | None = None) -> Tensor:
        """The head's group for each query and class, in a shape that broadcasts to the scores."""
        regions = self.clusters(features)[:, None]
        if not self.per_class:
            return regions
        n_classes = len(self.gallery.classes or ())
        return regions * n_classes + (
            torch.arange(n_classes, device=self._device) if columns is None else columns
        )

    def _predict(self, features: Tensor, alpha: float | None) -> tuple[Tensor, Tensor, Tensor]:
        """`[B, C]` logits, probabilities and sets."""
        logits, probabilities, scores = self._scores(features)
        limits = self._limits if alpha is None else self.head.thresholds(self.head.rate(alpha))
        sets = with_fallback(not_above(scores, limits[self._groups(features)]), logits)
        return logits, probabilities.to(features.dtype), sets

    def _set_level(self, level: float) -> None:
        self.level = level
        if self.head.calibrated:
            self._limits = self.head.thresholds(level)  # a tensor, so that a new level compiles nothing again

    def _p_values(self, features: Tensor, columns: Tensor | None = None) -> Tensor:
        scores = self._scores(features, columns)[2]
        grouped = self.per_class or self.clusters.count
        return self.head.table.p_values(scores, self._groups(features, columns) if grouped else None)

    def _warn_if_unbacked(self, rate: float) -> None:
        if self.head.first_use((rate,)) and (
            shortfall := self.head.shortfall(rate, "queries", "classes or clusters")
        ):
            aside = "" if self.method == "distance" else ", besides the quarter that fits the temperature"
            warn(f"{shortfall}{aside}. Until then, those labels are always kept")

    def _follow_gallery(self) -> None:
        """Calibrate again on the kept queries, so that no old guarantee stays in force."""
        level = self.level
        self._derive()
        self.head.clear()
        if len(self.enrolment.queries):
            try:
                with self.atomic():
                    self._calibrate_on(self.enrolment.calibration_queries())
            except ValueError as error:
                warn(f"the calibration does not carry over to this gallery, so call calibrate again: {error}")
        self._set_level(level)

    def _features_of(self, x: Inputs) -> Tensor:
        self.enrolment.require_gallery()
        self._require_calibration()
        return self.scorer.features(self._embed(x))

    def _derive(self) -> None:
        if len(self.gallery) and self._device.type != "meta":
            self._support = Support(self.gallery)
        self._set_level(self.level)
