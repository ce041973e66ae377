"""The index over a gallery's base, which stays as it is until the next merge."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..scores.geometric import Geometric
from ..state.constants import QUANTISER_WIDTH
from .approximate import ApproximateIndex
from .exact import ExactIndex
from .index import Index


class BaseIndex:
    """Proposes slots of the base. It turns features into the points that an index can rank."""

    def __init__(
        self, scorer: Geometric, features: Tensor, centre: Tensor, approximate: ApproximateIndex | None
    ) -> None:
        self.scorer, self.features, self.centre, self.approximate = scorer, features, centre, approximate

    def search_exactly(self, queries: Tensor, k: int) -> Tensor:
        """`[B, at least k]` slots, among them each query's `k` nearest."""
        return self._exact.search(self._query_points(queries, self._exact_padding), k)

    def search(self, queries: Tensor, k: int) -> Tensor:
        """As `search_exactly`, unless the index is approximate. That gives −1 where it finds too few."""
        if self.approximate is None:
            return self.search_exactly(queries, k)
        found = self.approximate.search(self._query_points(queries, self._approximate_padding), k)
        if len(self.approximate) == len(self.features):
            return found
        indexed, blank = self._indexed_and_blank
        return torch.cat([indexed[found].where(found >= 0, -1), blank[:k].expand(len(found), -1)], dim=1)

    def approximate_points(self) -> Tensor:
        """What an approximate index holds."""
        indexed, blank = self._indexed_and_blank
        features = self.features[indexed] if len(blank) else self.features
        return self._points(features, self._approximate_padding)

    @cached_property
    def _indexed_and_blank(self) -> tuple[Tensor, Tensor]:
        """Under the cosine a zero vector scores 1, but in an index it would seem to score a half.

        So zero vectors stay out of it, and a few of them join every query's candidates.
        """
        is_blank = torch.zeros_like(self.features[:, 0], dtype=torch.bool)
        if self._exact_padding and not self.scorer.needs_fit:
            is_blank = ~self.features.any(1)
            is_blank[0] &= ~is_blank.all()  # an index cannot be empty
        return (~is_blank).nonzero()[:, 0], is_blank.nonzero()[:, 0]

    @cached_property
    def _exact(self) -> Index:
        return ExactIndex(self._points(self.features, self._exact_padding), self.scorer.by_product)

    @cached_property
    def _exact_padding(self) -> int:
        """An item's offset becomes one more coordinate, where queries have 0."""
        if self.scorer.needs_fit or self.scorer.by_product:
            return int(self.scorer.needs_fit)
        offsets = self.scorer.split(self.features)[1]
        return int(offsets is not None and bool(offsets.any()))

    @property
    def _approximate_padding(self) -> int:
        """Nobody knows a learned score's width in advance, so it is padded to suit any factory string."""
        return QUANTISER_WIDTH - len(self.centre) % QUANTISER_WIDTH if self.scorer.needs_fit else 0

    def _points(self, features: Tensor, padding: int) -> Tensor:
        if not padding:
            return features - self.centre
        vectors, offsets = self.scorer.split(features)
        points = pad(vectors - self.centre, (0, padding))
        if offsets is not None:
            points[:, len(self.centre)] = offsets.sqrt()
        return points

    def _query_points(self, features: Tensor, padding: int) -> Tensor:
        features = features.detach().nan_to_num(0.0, 0.0, 0.0)
        if self.scorer.by_product:
            return features  # moving the gallery changes all of a query's products alike
        centred = features[:, : len(self.centre)] - self.centre
        return pad(centred, (0, padding)) if padding else centred


def energy_terms(scorer: Geometric, features: Tensor, centre: Tensor) -> tuple[Tensor, Tensor]:
    """Centred `[N, D]` vectors and `[N]` terms. An energy is both items' terms less twice their product."""
    vectors, offsets = scorer.split(features)
    vectors = vectors - centre
    terms = vectors.square().sum(1)
    return vectors, terms if offsets is None else terms + offsets
