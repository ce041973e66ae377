"""Few-shot classes by full conformal prediction, with no calibration split."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._core.checks import check_choice, check_count, check_rate
from .._core.chunks import in_chunks
from .._core.progress import progress
from .._core.types import Batches, Copies, Embed, Encoder, Inputs, Label, Labels, ProcessGroup, Unpack
from ..calibration.rule import with_fallback
from ..calibration.shortfall import scores_needed, too_little_data
from ..data.batches import data_of
from ..data.copies import check_copies
from ..data.samples import Items, labels_of
from ..errors import warn
from ..gallery.enrolment import Enrolment
from ..gallery.gallery import Gallery
from ..gallery.inputs import EnrolledInputs
from ..metrics.report import Report
from ..scores.choice import SearchScore, search_score
from ..scores.clusters import Clusters
from ..scores.fitting import Fitting
from ..wrapper import Wrapper, exportable
from .queries import check_entries, queries_to_evaluate
from .refits import nearest_within_and_beyond, transductive_p_values
from .report import class_report
from .support import Support

MAX_K = 256


@exportable
class TransductivePrediction(NamedTuple):
    p_values: Tensor
    """`[B, C]` in float64, with columns in the order of `.classes`."""
    prediction_set: Tensor
    """`[B, C]` booleans; never empty."""


class TransductiveClassifier(Wrapper, saved_as="TransductiveClassifier"):
    """Sets of classes from the support set alone, which must be exchangeable with the queries.

    An item's score is the sum of its `k` smallest distances within its class, over the sum of its `k`
    smallest to other classes. The p-values are those of refitting for each query and label.

    Args:
        encoder: the network, or None where inputs are embeddings.
        score: `"euclidean"`, `"cosine"`, or `"learned"` after a `fit` on other data.
        k: how many neighbours a score sums.
        alpha: the error rate.
        copies: `"real"` says that repeated rows occur as often in use. By default rates hold either way.
        embed: the name of the method that embeds a batch, or a function `(encoder, x) -> [B, D]`.
        embed_query: the same for queries, where they are embedded another way.
        unpack: turns a batch into `(x, labels)`.

    >>> labels = torch.arange(60) % 3
    >>> x = 20 * torch.eye(3)[labels] + torch.randn(60, 3)
    >>> TransductiveClassifier().enroll(x[:-1], labels[:-1])(x[-1:]).prediction_set
    tensor([[False, False,  True]])
    """

    k: int
    alpha: float
    nearest: Tensor
    _support: Support

    def __init__(
        self,
        encoder: Encoder | None = None,
        *,
        score: SearchScore = "euclidean",
        k: int = 1,
        alpha: float = 0.1,
        copies: Copies = "cautious",
        embed: Embed | None = None,
        embed_query: Embed | None = None,
        unpack: Unpack | None = None,
    ) -> None:
        # A ratio of scores means nothing for the dot product, which can be negative.
        super().__init__(encoder, embed, embed_query, unpack)
        self.scorer = search_score(check_choice(score, "score", ("euclidean", "cosine", "learned")))
        self.clusters = Clusters(0)
        self.fitting = Fitting(self.scorer, self.clusters, new_classes=False, copies=check_copies(copies))
        self.gallery = Gallery(self.scorer)
        self.enrolment = Enrolment(self.embedder, self.fitting, self.gallery)
        self._fix(
            score=score, k=check_count(k, "k", 1, MAX_K), alpha=check_rate(alpha, "alpha"), copies=copies
        )
        self._declare("nearest")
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
            items = Items(items.embeddings.double(), labels_of(items))  # float32 features would break ties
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

    @property
    def calibrated(self) -> bool:
        return len(self.gallery) > 0

    @property
    def classes(self) -> list[Label]:
        """The enrolled labels, sorted: the columns of every result."""
        return list(self.gallery.classes or [])

    def forward(self, x: Inputs, alpha: float | None = None) -> TransductivePrediction:
        """Classify `B` queries. `alpha` overrides the error rate."""
        self.enrolment.require_gallery()
        with torch.no_grad():
            p_values, sets = self._decide(self._of_embeddings(self._embed(x)), alpha)
        return TransductivePrediction(p_values, torch.ones_like(sets) if self.staleness.suspects() else sets)

    @torch.no_grad()
    def p_values(self, x: Inputs) -> Tensor:
        """`[B, C]` in float64. `p_values(x) > alpha` is the raw set."""
        self.enrolment.require_gallery()
        self.staleness.refuse("p_values")
        return self._of_embeddings(self._embed(x))

    @torch.no_grad()
    def evaluate(
        self,
        x: Inputs | Batches,
        labels: Labels | None = None,
        *,
        alpha: float | None = None,
        process_group: ProcessGroup | None = None,
    ) -> Report:
        """Measure the sets on labelled test queries. Normalised p-values stand in for probabilities."""
        self.enrolment.require_gallery()
        self.staleness.warn_if_stale()
        queries = self._read_items(data_of(x, labels), process_group, query=True)
        embeddings, codes, n_left_out = queries_to_evaluate(queries, self.enrolment)
        p_values, sets = self._decide(self._of_embeddings(embeddings), alpha)
        logits, promise = p_values.log(), "on average over support sets"
        return class_report(logits, None, sets, codes, self.classes, alpha or self.alpha, promise, n_left_out)

    def _decide(self, p_values: Tensor, alpha: float | None) -> TransductivePrediction:
        rate = self.alpha if alpha is None else check_rate(alpha, "alpha")
        return TransductivePrediction(p_values, with_fallback(p_values > rate, p_values))

    def _of_embeddings(self, embeddings: Tensor) -> Tensor:
        features = self.scorer.features(embeddings.double())
        if not torch.compiler.is_compiling():
            check_entries(len(features), len(self.classes))
        p_values = in_chunks(self._p_values, max(16, self._chunk), features)
        return p_values.where(features.isfinite().all(1, keepdim=True), 1.0)

    @property
    def _chunk(self) -> int:
        """How many queries fit the working memory at a time."""
        entries = len(self.gallery) + 2 * self.k * len(self.gallery.classes or ())
        return (2**18 if self._device.type == "cpu" else 2**24) // entries

    def _p_values(self, features: Tensor) -> Tensor:
        distances, by_class = self._support.scores(features, self.k)
        return transductive_p_values(distances, by_class, self.nearest, self.gallery.codes)

    def _follow_gallery(self) -> None:
        gallery, k = self.gallery, self.k
        if not len(gallery):
            return
        if len(gallery.sizes) < 2 or len(gallery) <= k:
            raise ValueError(f"the support set needs at least two classes and more than k={k} items")
        self._check_fit_is_apart()
        self._derive()
        nearest = []
        with progress(len(gallery), "finding neighbours") as bar:
            for own in torch.arange(len(gallery), device=self._device).split(max(64, self._chunk)):
                by_class = self._support.nearest_others(gallery.features[own], own, k)
                nearest.append(nearest_within_and_beyond(by_class, gallery.codes[own]))
                bar.update(len(own))
        self._store(nearest=torch.cat(nearest))
        if n_small := int((gallery.sizes <= k).sum()):
            warn(
                f"{n_small} classes have k={k} examples or fewer, so their items have no full score and "
                "make every set larger: enroll more examples, or lower k"
            )
        if len(gallery) < (needed := scores_needed(self.alpha)):
            shortfall = too_little_data(f"alpha={self.alpha:g}", "items", len(gallery), needed)
            warn(f"{shortfall}. Until then, every label is kept")

    def _check_fit_is_apart(self) -> None:
        if self.scorer.needs_fit and (
            not self.fitting.fitted or self.fitting.has_seen(self.gallery.items()).any()
        ):
            raise ValueError(
                'score="learned" needs fit(x, labels) first, on items that are not in the support set'
            )

    def _derive(self) -> None:
        if len(self.gallery) and self._device.type != "meta":
            self._support = Support(self.gallery)
