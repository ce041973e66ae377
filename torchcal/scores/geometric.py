"""Scores that rise with the energy `|a − b|² + offset(a) + offset(b)`."""

import math

import torch
from torch import Tensor

from .._core.precision import encoder_noise, squared_norms, widen
from ..tiles.products import ProductTiles
from ..tiles.protocols import Tiles
from .base import Score

_LENGTH_SAMPLE = 256


class Geometric(Score):
    """That form lets all such scores run on the same matrix products and the same neighbour index.

    `forward` broadcasts over leading dimensions.
    """

    by_product = False
    """Whether neighbours rank by the largest inner product, so that an item need not be its own nearest."""

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return self._score(first, second).nan_to_num(math.nan, math.nan, math.nan)

    def _score(self, first: Tensor, second: Tensor) -> Tensor:
        raise NotImplementedError

    def split(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        """The vectors, and their offsets if there are any."""
        return features, None

    def score_of(self, energy: Tensor) -> Tensor:
        raise NotImplementedError

    def energy_of(self, score: Tensor) -> Tensor:
        raise NotImplementedError

    def bound(self, scores: Tensor, direction: int | Tensor, features: Tensor) -> Tensor:
        # One item embedded in two batches is not quite 0 from itself.
        squared_length = squared_norms(features[:_LENGTH_SAMPLE]).median()
        floor = self.score_of(encoder_noise(features.dtype) * squared_length)
        return widen(scores, direction).where(scores.abs() > floor, floor * (direction > 0))

    def tiles(self, features: Tensor, codes: Tensor, max_bins: int) -> Tiles:
        return ProductTiles(self, features, codes, max_bins)


class Euclidean(Geometric, saved_as="Euclidean"):
    """The distance."""

    name = "euclidean"

    def _score(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.linalg.vector_norm(first - second, dim=-1)

    def score_of(self, energy: Tensor) -> Tensor:
        return energy.clamp(min=0).sqrt()

    def energy_of(self, score: Tensor) -> Tensor:
        return score * score.abs()


class Cosine(Geometric, saved_as="Cosine"):
    """`1 − cosine`, as half a squared distance, which does not cancel. A zero vector scores 1."""

    name = "cosine"

    def features(self, embeddings: Tensor) -> Tensor:
        return _unit_vectors(embeddings)

    def _score(self, first: Tensor, second: Tensor) -> Tensor:
        return ((first - second).square().sum(-1) + _is_zero(first) + _is_zero(second)) / 2

    def split(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        return features, _is_zero(features).to(features.dtype)

    def score_of(self, energy: Tensor) -> Tensor:
        return energy.clamp(min=0) / 2

    def energy_of(self, score: Tensor) -> Tensor:
        return 2 * score


class Normalized(Euclidean, saved_as="Normalized"):
    """The distance between unit vectors, as contrastive and triplet losses mostly use it."""

    name = "normalized"

    def features(self, embeddings: Tensor) -> Tensor:
        return _unit_vectors(embeddings)


class Hamming(Geometric, saved_as="Hamming"):
    """The number of bits that differ, which is the energy of vectors of zeros and ones."""

    name = "hamming"

    def _score(self, first: Tensor, second: Tensor) -> Tensor:
        return (first - second).abs().sum(-1)

    def score_of(self, energy: Tensor) -> Tensor:
        return energy.clamp(min=0)

    def energy_of(self, score: Tensor) -> Tensor:
        return score


def _unit_vectors(embeddings: Tensor) -> Tensor:
    lengths = torch.linalg.vector_norm(embeddings, dim=-1, keepdim=True)
    return embeddings / lengths.masked_fill(lengths == 0, 1.0)


def _is_zero(features: Tensor) -> Tensor:
    return torch.linalg.vector_norm(features, dim=-1) == 0


class Dot(Geometric, saved_as="Dot"):
    """The negated dot product: `(|a − b|² − |a|² − |b|²) / 2`."""

    name = "dot"
    by_product = True

    def _score(self, first: Tensor, second: Tensor) -> Tensor:
        return -(first.double() * second).sum(-1).to(torch.promote_types(first.dtype, second.dtype))

    def split(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        return features, -squared_norms(features)

    def score_of(self, energy: Tensor) -> Tensor:
        return energy / 2

    def energy_of(self, score: Tensor) -> Tensor:
        return 2 * score
