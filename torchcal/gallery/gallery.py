"""Enrolled items, and the one neighbour index over them."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core.chunks import in_chunks, rows_per_chunk
from .._core.grouping import permutation, sum_by
from .._core.outliers import outlier_fences, robust_centre
from .._core.types import Label
from ..data.labels import as_labels, number_labels
from ..data.samples import Items, join
from ..scores.geometric import Geometric
from ..state.layer import Layer
from .approximate import ApproximateIndex
from .exact import ExactIndex
from .index import Index


class Neighbours(NamedTuple):
    """`[B, k]`, nearest first. One that an approximate index did not find has row −1 and score inf."""

    rows: Tensor
    scores: Tensor


class Gallery(Layer, saved_as="Gallery"):
    """The index proposes neighbours, and the score itself then ranks them, so its units always hold."""

    features: Tensor
    embeddings: Tensor  # kept only where a later fit could change the features
    centre: Tensor
    codes: Tensor
    classes: list[Label] | None
    trained_on: int
    scorer: Geometric

    def __init__(self, scorer: Geometric, factory: str = "Flat", search_parameters: str = "") -> None:
        super().__init__()
        self._refer_to(scorer=scorer)
        self.factory, self.search_parameters = factory, search_parameters
        self.exact = factory == "Flat"
        self._approximate: ApproximateIndex | None = None
        self._declare("features", "embeddings", "centre", "codes", "packed", classes=None, trained_on=0)

    def __len__(self) -> int:
        return self.features.shape[0]

    def items(self) -> Items:
        labels = None if self.classes is None else as_labels(self.classes)[self.codes.numpy(force=True)]
        return Items(self.embeddings if self.scorer.needs_fit else self.features, labels)

    def clear(self) -> None:
        self._approximate = None
        self._clear(*self._tensors, classes=None)

    def assign(self, items: Items) -> None:
        self._hold(items, self.scorer.features(items.embeddings))
        self._build()

    def append(self, items: Items) -> None:
        if (items.labels is None) != (self.classes is None):
            raise ValueError("cannot mix labelled and unlabelled items in one gallery")
        features, n_before = self.scorer.features(items.embeddings), len(self)
        self._hold(join([self.items(), items]), torch.cat([self.features, features]))
        small_step = self._approximate if len(self) <= 2 * self.trained_on else None
        self._approximate = small_step and small_step.extended(self._points(self.features[n_before:]))
        if self._approximate is None:
            self._build()

    def exact_over(self, features: Tensor, scorer: Geometric | None = None) -> "Gallery":
        """An exact, unlabelled gallery of other features."""
        other = Gallery(scorer or self.scorer)
        other._move(self._device)
        other.features = features
        other._build()
        return other

    def search(self, queries: Tensor, k: int, complete: bool = True) -> Neighbours:
        """The `k` nearest of `[B, F]` features. `complete` searches exactly where the index finds too few."""
        rows = self.candidates(queries, k, complete)
        scores = self.scores_at(queries, rows)
        scores, order = (scores if complete else scores.where(rows >= 0, math.inf)).sort(stable=True)
        return Neighbours(rows.gather(1, order[:, :k]), scores[:, :k])

    def rank_all(self, queries: Tensor) -> Tensor:
        """`[B, N]`: every row, nearest first."""
        rows = torch.arange(len(self), device=self._device).expand(len(queries), -1)
        return self.scores_at(queries, rows).argsort(dim=1, stable=True)

    def candidates(self, queries: Tensor, k: int, complete: bool = True) -> Tensor:
        """At least `k` rows for each query, among them its nearest, in no set order."""
        vectors = self._query_vectors(queries)
        if not len(queries):
            return self.codes.new_empty(0, k, dtype=torch.long)
        if self._approximate is None:
            return self._exact_index.search(vectors, k)
        rows = self._approximate.search(vectors, k)
        if complete and (short := (rows < 0).any(1)).any():
            rows[short] = self._exact_index.search(vectors[short], k)[:, :k]
        return rows

    def scores_at(self, queries: Tensor, rows: Tensor) -> Tensor:
        """The scores of `[B, F]` features against their `[B, k]` rows."""
        size = rows_per_chunk(rows.shape[1] * self.features.shape[1], rows.device)
        return in_chunks(
            lambda part, own: self.scorer(part[:, None], self.gather(self.features, own)), size, queries, rows
        )

    @staticmethod
    def gather(table: Tensor, rows: Tensor) -> Tensor:
        """`table[rows]`, faster. Row −1 reads row 0."""
        return torch.embedding(table, rows.clamp(min=0))

    def members(self, codes: Tensor, limit: int) -> Tensor:
        """`[B, <= limit]` rows of each class, padded with −1. A larger class gives a uniform sample."""
        order, sizes = self._shuffled_by_class, self.sizes[codes, None]
        steps = torch.arange(min(limit, int(sizes.max())), device=codes.device)
        turns = permutation(len(codes), codes.device)[:, None] * 2654435761
        starts = (self.sizes.cumsum(0) - self.sizes)[codes, None]
        return order[starts + (turns + steps) % sizes].where(steps < sizes, -1)

    @cached_property
    def sizes(self) -> Tensor:
        return sum_by(self.codes, torch.ones_like(self.codes), len(self.classes or ()))

    @cached_property
    def class_means(self) -> Tensor:
        with torch.inference_mode(False):
            origin = robust_centre(self.features)
            centred = self.features - origin
            radii = torch.linalg.vector_norm(centred, dim=1, keepdim=True)
            # One far outlier would carry its class's mean away; a whole class of them keeps its own.
            weights = torch.ones_like(radii).masked_fill_(radii > outlier_fences(radii)[1], 1e-12)
            sums, totals = (
                sum_by(self.codes, part, len(self.sizes)) for part in (centred.mul_(weights), weights)
            )
            return sums / totals + origin

    @cached_property
    def _shuffled_by_class(self) -> Tensor:
        shuffled = permutation(len(self), self._device)
        return shuffled[self.codes[shuffled].argsort(stable=True)]

    @cached_property
    def _exact_index(self) -> Index:
        return ExactIndex(self._points(self.features), self.scorer.by_product)

    def _hold(self, items: Items, features: Tensor) -> None:
        self._clear("embeddings", "codes", classes=None)
        if items.labels is not None:
            classes, codes = number_labels(items.labels, self._device)
            self._store(codes=codes, classes=classes)
        self._store(features=features, **({"embeddings": items.embeddings} if self.scorer.needs_fit else {}))

    def _build(self) -> None:
        vectors = self.scorer.split(self.features[:: 1 + len(self) // 10_000])[0]
        self._approximate = None
        self._store(centre=robust_centre(vectors), trained_on=len(self))
        if not self.exact:
            points, by_product = self._points(self.features), self.scorer.by_product
            self._approximate = ApproximateIndex.build(
                points, self.factory, self.search_parameters, by_product
            )

    def _points(self, features: Tensor) -> Tensor:
        """What the index holds. An offset becomes one more coordinate, where queries have 0."""
        if not self._has_offsets:
            return features - self.centre
        vectors, offsets = self.scorer.split(features)
        extra = vectors[:, :0] if offsets is None else offsets[:, None].sqrt()
        return pad(torch.cat([vectors - self.centre, extra], dim=1), (0, self._padding - extra.shape[1]))

    def _query_vectors(self, features: Tensor) -> Tensor:
        features = features.detach().nan_to_num(0.0, 0.0, 0.0)
        if self.scorer.by_product:
            return features  # moving the gallery changes all of a query's products alike
        if not self._has_offsets:
            return features - self.centre
        return pad(features[:, : len(self.centre)] - self.centre, (0, self._padding))

    @cached_property
    def _has_offsets(self) -> bool:
        if self.scorer.needs_fit or self.scorer.by_product or not self.exact:
            return self.scorer.needs_fit
        offsets = self.scorer.split(self.features)[1]
        return offsets is not None and bool(offsets.any())

    @property
    def _padding(self) -> int:
        """Quantisers cut vectors into equal parts, and nobody knows a learned score's width in advance."""
        return 1 if self.exact else 64 - len(self.centre) % 64

    def _refresh(self) -> None:
        for name in ("sizes", "class_means", "_shuffled_by_class", "_exact_index", "_has_offsets"):
            vars(self).pop(name, None)

    def _saved_state(self) -> dict[str, Any]:
        packed = {} if self._approximate is None else {"packed": self._approximate.pack()}
        return super()._saved_state() | packed

    def _restore(self, state: dict[str, Any]) -> None:
        packed = state.pop("packed")
        self._approximate = ApproximateIndex.unpack(packed, self.search_parameters) if len(packed) else None
        super()._restore(state)
