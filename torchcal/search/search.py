"""Search: which gallery items match?"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._core.checks import check_choice, check_count, one_rate, optional_rate
from .._core.types import Batches, Copies, Embed, Encoder, Inputs, Label, Labels, ProcessGroup, Unpack
from ..calibration.head import ConformalHead
from ..calibration.rule import strictly_below
from ..calibration.shortfall import scores_needed, too_little_data
from ..calibration.temperature import TemperatureScaling
from ..data.batches import data_of
from ..data.copies import check_copies
from ..data.labels import number_labels
from ..data.samples import Items, labels_of, take
from ..errors import warn
from ..gallery.enrolment import Enrolment, Queries
from ..gallery.gallery import Gallery, Neighbours
from ..gallery.inputs import EnrolledInputs
from ..metrics.report import Report
from ..scores.choice import SearchScore, search_score
from ..scores.clusters import Clusters
from ..scores.fitting import Fitting
from ..wrapper import Wrapper, exportable
from .confidence import CONTEXT, Confidence, Retrieved, fitted_ranks
from .report import search_report, summarise_sets
from .retrieval import (
    Matches,
    context_of,
    depth_of,
    in_batches,
    pool_size,
    retrieve,
    retrieve_among,
    sets_within,
)

ANY, ALL, ENROLLED, STRANGER = range(4)  # the head's groups
MAX_RESULTS = 2**28


@exportable
class SearchResult(NamedTuple):
    index: Tensor  # type: ignore[assignment]
    """`[B, k]` positions in the gallery, nearest first."""
    score: Tensor
    """`[B, k]`, in the same units as for pairs."""
    probability: Tensor
    """`[B, k]`, that the item has the query's class."""


class CalibratedSearch(Wrapper, saved_as="CalibratedSearch"):
    """Nearest neighbours with a calibrated confidence for each, and match sets with a stated error rate.

    Args:
        encoder: the network, or None where inputs are embeddings.
        score: `"euclidean"`, `"cosine"`, `"dot"` or `"learned"`.
        alpha: the error rate.
        index: a faiss factory string, such as `"IVF1024,Flat"` or `"HNSW32"`. `"Flat"` is exact.
        search_parameters: for an approximate index, such as `"nprobe=32"` or `"efSearch=128"`.
        copies: `"real"` says that repeated rows occur as often in use. By default rates hold either way.
        embed: the name of the method that embeds a batch, or a function `(encoder, x) -> [B, D]`.
        embed_query: the same for queries, where they are embedded another way.
        unpack: turns a batch into `(x, labels)`.

    >>> labels = torch.arange(300) % 20
    >>> x = 10 * torch.eye(20)[labels] + torch.randn(300, 20)
    >>> search = CalibratedSearch().enroll(x[:60], labels[:60]).calibrate(x[60:-1], labels[60:-1])
    >>> sorted(search(x[-1:], k=3).index[0].tolist())
    [19, 39, 59]
    """

    alpha: float

    def __init__(
        self,
        encoder: Encoder | None = None,
        *,
        score: SearchScore = "euclidean",
        alpha: float = 0.1,
        index: str = "Flat",
        search_parameters: str = "",
        copies: Copies = "cautious",
        embed: Embed | None = None,
        embed_query: Embed | None = None,
        unpack: Unpack | None = None,
    ) -> None:
        if not isinstance(index, str) or not isinstance(search_parameters, str):
            raise TypeError(
                'index and search_parameters must be strings, such as "IVF1024,Flat" and "nprobe=32"'
            )
        super().__init__(encoder, embed, embed_query, unpack)
        self.scorer = search_score(score)
        self.clusters = Clusters(0)
        self.fitting = Fitting(self.scorer, self.clusters, new_classes=False, copies=check_copies(copies))
        self.gallery = Gallery(self.scorer, index, search_parameters)
        self.enrolment = Enrolment(self.embedder, self.fitting, self.gallery)
        self.confidence = Confidence()
        self.scaling = TemperatureScaling().requires_grad_(False)
        self.head = ConformalHead(alpha)
        self._fix(
            score=score,
            alpha=self.head.alpha,
            index=index,
            search_parameters=search_parameters,
            copies=copies,
        )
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
            self._calibrate_on(self.enrolment.calibration_queries())
        return self

    @property
    def calibrated(self) -> bool:
        return self.head.calibrated

    @property
    def labels(self) -> list[Label] | None:
        """Each gallery item's label; None for an unlabelled gallery."""
        classes = self.gallery.classes
        return None if classes is None else [classes[code] for code in self.gallery.codes.tolist()]

    def forward(self, x: Inputs, k: int = 3, alpha: float | None = None) -> SearchResult:
        """The `k` nearest items of `B` queries, or all there are. No error rate enters into them."""
        queries = self._features_of(x)
        optional_rate(alpha, "alpha")
        self.staleness.suspects()
        k = min(check_count(k, "k", 1), len(self.gallery))
        _check_fits(len(queries) * k, f"k={k:,} for {len(queries):,} queries")
        neighbours = context_of(self.gallery, queries, k)
        size = max(1, 2**19 // (neighbours.rows.shape[1] * queries.shape[1]))
        if len(queries) <= size:
            logits = self.confidence(queries, neighbours, self.gallery, k)
        else:
            parts = zip(*(column.split(size) for column in (queries, *neighbours)), strict=True)
            logits = torch.cat(
                [self.confidence(part, Neighbours(*own), self.gallery, k) for part, *own in parts]
            )
        return SearchResult(neighbours.rows[:, :k], neighbours.scores[:, :k], self.scaling(logits).sigmoid())

    @torch.no_grad()
    def match_sets(self, x: Inputs, cover: str = "any", alpha: float | None = None) -> list[Tensor]:
        """For each query, the gallery positions that may match it, nearest first.

        `cover="any"` misses every true match for at most a share `alpha` of the queries whose class is
        enrolled. `cover="all"` misses at most that share of a query's true matches, on average.
        """
        self._require_labels("match_sets")
        self.staleness.refuse("match_sets")
        return self._match_sets(self._features_of(x), cover, alpha)

    @torch.no_grad()
    def enrolled_p_value(self, x: Inputs) -> Tensor:
        """`[B]`; small where the query's class seems not to be in the gallery."""
        self._require_labels("enrolled_p_value")
        self.staleness.refuse("enrolled_p_value")
        nearest = context_of(self.gallery, self._features_of(x)).scores[:, 0]
        return self.head.table.p_values(nearest, nearest.new_tensor(ENROLLED, dtype=torch.long))

    def threshold(
        self,
        *,
        miss_rate: float | None = None,
        false_match_rate: float | None = None,
        guaranteed: bool = True,
    ) -> float:
        """The nearest score up to which to accept a query as enrolled.

        `miss_rate` is the share of enrolled classes' queries turned away, and `false_match_rate` the share
        of strangers accepted. Raises `ValueError` where the data cannot back the rate.
        """
        self._require_labels("threshold")
        self.staleness.refuse("threshold", thorough=True)
        of_misses, rate = one_rate(miss_rate, false_match_rate)
        group = ENROLLED if of_misses else STRANGER
        shortfall = self._shortfall(group, rate)
        if shortfall and (guaranteed or not self.head.table.totals[group]):
            raise ValueError(shortfall)
        limit = (self.head.thresholds(rate) if guaranteed else self.head.empirical_thresholds(rate))[group]
        return float(limit if of_misses else strictly_below(-limit))

    @torch.no_grad()
    def evaluate(
        self,
        x: Inputs | Batches,
        labels: Labels | None = None,
        *,
        k: int = 3,
        cover: str = "any",
        alpha: float | None = None,
        process_group: ProcessGroup | None = None,
    ) -> Report:
        """Measure the top `k` probabilities and the match sets on labelled test queries."""
        self._require_calibration()
        self.staleness.warn_if_stale()
        items = self._read_items(data_of(x, labels), process_group, query=True)
        self.embedder.check_dimension(items.embeddings)
        queries, k = self.scorer.features(items.embeddings), min(check_count(k, "k", 1), len(self.gallery))
        _check_fits(len(queries) * k, f"k={k:,} for {len(queries):,} queries")
        ranks, sets = torch.arange(1, min(len(self.gallery), max(k, CONTEXT)) + 1, device=self._device), None
        if self.gallery.classes is None:
            parts = self._retrieve_among(queries, items, ranks)
        else:
            codes, neighbours = self.enrolment.codes_of(items), context_of(self.gallery, queries, k)
            if not (codes >= 0).any():
                raise ValueError("no test query's class is enrolled: check that the labels agree")
            match = self.gallery.codes[neighbours.rows] == codes[:, None]
            parts = in_batches(Retrieved(queries, neighbours, match, torch.ones_like(match), self.gallery))
            found = self._match_sets(queries[codes >= 0], cover, alpha)
            sets = summarise_sets(found, codes, self.gallery, cover, self.head.rate(alpha))
        logits = [self.scaling(self.confidence(*part[:2], part.gallery, k)) for part in parts]
        return search_report(parts, torch.cat(logits), sets)

    def _calibrate_on(self, kept: Queries) -> None:
        features, queries = kept.features[kept.counted], take(kept.items, kept.counted)
        if self.gallery.classes is None:
            depth = min(depth_of(self.gallery), pool_size(self.gallery, len(features)) - 1)
            ranks = fitted_ranks(max(1, depth), self._device)
            self.confidence.fit(self._retrieve_among(features, queries, ranks), ranks)
            self.head.assign(features.new_empty(0))
        else:
            codes, ranks = kept.codes[kept.counted], fitted_ranks(depth_of(self.gallery), self._device)
            parts, matches = retrieve(self.gallery, features, codes, ranks)
            self.confidence.fit(parts, ranks)
            self._calibrate_head(matches, enrolled=codes >= 0)
        self.scaling.assign(1.0, features.new_zeros(()))

    def _calibrate_head(self, matches: Matches, enrolled: Tensor) -> None:
        upper = (matches.gaps, matches.scores, matches.nearest[enrolled])
        tables = [self.scorer.bound(scores, 1, self.gallery.features) for scores in upper]
        tables.append(-self.scorer.bound(matches.lowest[~enrolled], -1, self.gallery.features))
        groups = torch.cat(
            [torch.full_like(table, group, dtype=torch.long) for group, table in enumerate(tables)]
        )
        weights = torch.ones_like(groups, dtype=torch.float64).masked_scatter(groups == ALL, matches.weights)
        self.head.assign(torch.cat(tables), groups, weights, weights.new_ones(len(tables)))

    def _retrieve_among(self, features: Tensor, items: Items, ranks: Tensor) -> list[Retrieved]:
        _, codes = number_labels(labels_of(items), self._device)
        if codes.bincount().max() < 2:
            raise ValueError(
                "an unlabelled gallery needs labelled items that match, but no class has two items"
            )
        return retrieve_among(self.gallery, features, codes, ranks)

    def _match_sets(self, queries: Tensor, cover: str, alpha: float | None) -> list[Tensor]:
        group = ANY if check_choice(cover, "cover", ("any", "all")) == "any" else ALL
        rate = self.head.rate(alpha)
        limit = float(self.head.thresholds(rate)[group])
        if limit < math.inf:
            return sets_within(self.gallery, queries, limit, from_nearest=group == ANY)
        problem = self._shortfall(group, rate) or (
            f"index={self.gallery.factory!r} is too lossy for alpha={rate:g}: it missed too many "
            "true matches, so widen its search_parameters or use a finer index"
        )
        _check_fits(len(queries) * len(self.gallery), f"{problem}. Listing the whole gallery for each query")
        warn(f"{problem}. Every set is the whole gallery")
        return list(self.gallery.rank_all(queries))

    def _shortfall(self, group: int, rate: float) -> str | None:
        if not self.head.growth_needed(rate, slice(group, group + 1)):
            return None
        units = "strangers" if group == STRANGER else "queries of enrolled classes"
        return too_little_data(
            f"a rate of {rate:g}", units, float(self.head.table.totals[group]), scores_needed(rate)
        )

    def _require_labels(self, method: str) -> None:
        self._require_calibration()
        if self.gallery.classes is None:
            raise ValueError(f"{method} needs gallery labels to back its guarantee: call enroll(x, labels)")

    def _follow_gallery(self) -> None:
        """Calibrate again on the kept queries, so that no old guarantee stays in force."""
        self.head.clear()
        if len(self.enrolment.queries):
            try:
                with self.atomic():
                    self._calibrate_on(self.enrolment.calibration_queries())
            except ValueError as error:
                warn(f"the calibration does not carry over to this gallery, so call calibrate again: {error}")

    def _features_of(self, x: Inputs) -> Tensor:
        self.enrolment.require_gallery()
        self._require_calibration()
        return self.scorer.features(self._embed(x))


def _check_fits(n_results: int, request: str) -> None:
    if n_results > MAX_RESULTS:
        raise ValueError(f"{request} makes {n_results:,} results, over the limit of {MAX_RESULTS:,} a call")
