"""How likely a retrieved neighbour is to match, given the query's other neighbours."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.outliers import outlier_fences
from ..calibration.logistic import fit_logistic
from ..gallery.gallery import Gallery, Neighbours
from ..state.layer import Layer

CONTEXT = 12  # the neighbours that describe a query, whatever `k` is asked for
_SOFTNESS = 0.3  # the vote's bandwidth, as a share of the context's mean gap to the nearest score


class Retrieved(NamedTuple):
    """Labelled queries' neighbours at some ranks, of which the first `CONTEXT` are 1, 2, 3 and so on."""

    queries: Tensor  # [B, F]
    neighbours: Neighbours  # [B, R]
    match: Tensor  # [B, R]
    known: Tensor  # [B, R]: false where the neighbour is missing or has no label
    gallery: Gallery


def fitted_ranks(depth: int, device: torch.device) -> Tensor:
    """The context's ranks, then ranks that double up to `depth`."""
    doubling = [min(depth, CONTEXT << step) for step in range(1, ((depth - 1) // CONTEXT).bit_length() + 1)]
    return torch.tensor([*range(1, min(depth, CONTEXT) + 1), *doubling], device=device)


class Confidence(Layer, saved_as="Confidence"):
    """A logistic regression on a neighbour's score and context.

    A pair calibrator will not do here, since neighbours were picked for being near.
    """

    slopes: Tensor
    lowest: Tensor
    highest: Tensor
    intercept: float
    bandwidth: float

    def __init__(self) -> None:
        super().__init__()
        self._declare("slopes", "lowest", "highest", intercept=0.0, bandwidth=1.0)

    def fit(self, parts: list[Retrieved], ranks: Tensor) -> None:
        context = torch.cat([part.neighbours.scores[:, :CONTEXT] for part in parts])
        gaps = (context - context[:, :1]).mean(1)
        self.bandwidth = _SOFTNESS * (float(gaps.median()) or float(gaps.mean()) or 1.0)
        features = torch.cat(
            [self._features(*part[:2], ranks, part.gallery).mT[part.known] for part in parts]
        )
        match = torch.cat([part.match[part.known] for part in parts])
        # Each doubling of the rank counts alike, so that every `k` is calibrated.
        by_rank = (ranks / torch.cat([ranks[:1], ranks[:-1]])).log().where(ranks > CONTEXT, 1 / ranks)
        weights = torch.cat([by_rank.expand_as(part.known)[part.known] for part in parts])

        # An outlier must neither steer the fit nor, later, be extrapolated to certainty.
        low, high = outlier_fences(features)
        typical = ((features >= low) & (features <= high)).all(1)
        features, match, weights = features[typical], match[typical], weights[typical]
        lowest, highest = features.aminmax(dim=0)
        highest[1] = math.inf  # ranks go on
        # With few queries, everything but the score is shrunk away.
        ridge = torch.ones_like(lowest)
        ridge[0] = 0.1
        slopes, intercept = fit_logistic(features, match, weights, ridge)
        self._store(
            slopes=slopes[:, None],
            lowest=lowest[:, None],
            highest=highest[:, None],
            intercept=float(intercept),
        )

    def forward(self, queries: Tensor, neighbours: Neighbours, gallery: Gallery, k: int) -> Tensor:
        """`[B, k]` logits for the first `k` neighbours, which must include the whole context."""
        ranks = torch.arange(1, k + 1, device=queries.device)
        features = self._features(queries, neighbours, ranks, gallery).clamp(self.lowest, self.highest)
        return ((features * self.slopes).sum(1) + self.intercept).to(neighbours.scores.dtype)

    def _features(self, queries: Tensor, neighbours: Neighbours, ranks: Tensor, gallery: Gallery) -> Tensor:
        """`[B, 8 or 14, len(ranks)]`."""
        k, (rows, scores) = len(ranks), neighbours
        context, nearest = scores[:, :CONTEXT], scores[:, :1]
        kernel = ((nearest - scores) / self.bandwidth).clamp(max=20).exp()
        kernel = kernel / kernel[:, :CONTEXT].sum(1, keepdim=True)
        shares = kernel[:, None, :CONTEXT]
        vectors = gallery.gather(gallery.features, rows) - queries[:, None]
        near = vectors[:, :CONTEXT]
        columns = [
            scores[:, :k],
            ranks.to(scores.dtype).log(),
            kernel[:, :k],
            nearest,
            context.mean(1, keepdim=True),
            context[:, -1:],
            _lengths(vectors[:, :k] - (shares.mT * near).sum(1, keepdim=True)),
            _lengths(vectors[:, :k] - near.mean(1, keepdim=True)),
        ]
        if gallery.classes is not None:
            codes = gallery.codes[rows]
            vote = (shares * (codes[:, :k, None] == codes[:, None, :CONTEXT])).sum(2)
            to_class = _lengths(gallery.gather(gallery.class_means, codes) - queries[:, None])
            columns += [
                (vote + 0.01).log(),
                (1.01 - vote).log(),
                to_class[:, :k],
                to_class[:, :CONTEXT].amin(1, keepdim=True),
                to_class[:, :CONTEXT].mean(1, keepdim=True),
                gallery.sizes[codes[:, :k]].to(scores.dtype).log(),
            ]
        return torch.stack(torch.broadcast_tensors(*columns), dim=1)


def _lengths(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=2)
