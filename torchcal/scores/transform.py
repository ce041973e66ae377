"""The learned score, `sqrt(|f(a) − f(b)|² + o(a) + o(b))`: its transform `f` and its offset `o`.

`f` whitens by the spread within classes, shortens long vectors, and may append votes for the
reference classes. `o` grows where reference items crowd together, since nearness means less there.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from .._core.grouping import sum_by
from .._core.precision import inner_products, squared_distances
from ..state.constants import SPARSITY_NEIGHBOURS, VOTE_WEIGHT

_VOTE_RIDGE = 0.1  # beside a kernel whose diagonal is 1
_NOISE_SHARE = 1e-6  # of the total variance, added within classes so that no direction is free of noise
# Shrinkages and softnesses to try: from nearly the plain distance to nearly full whitening.
_SHAPES = ((0.8, 0.0), (0.8, 2.0), (0.45, 0.0), (0.45, 2.0), (0.08, 2.0))
_TINY = 1e-12  # keeps a division by no spread at all finite


class Setting(NamedTuple):
    shrinkage: float  # of the covariance within classes, toward a sphere
    softness: float  # 0 gives all vectors one length; more keeps some of their differences
    voting: bool


class Transform(NamedTuple):
    mean: Tensor  # [D]
    projection: Tensor  # [P, D]
    reference: Tensor  # [R, P]
    votes: Tensor  # [C, R]: kernel ridge regression from reference items to classes; C may be 0
    softness: float

    def apply(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """`[B, P + C]` vectors, and each one's mean squared distance to its nearest reference items."""
        vectors = _shorten(inner_products(embeddings - self.mean, self.projection), self.softness)
        squares = squared_distances(vectors, self.reference)
        sparsity = squares.topk(min(SPARSITY_NEIGHBOURS, len(self.reference)), largest=False).values.mean(1)
        if len(self.votes):
            votes = VOTE_WEIGHT * inner_products((-squares).exp(), self.votes)
            vectors = _shorten(torch.cat([vectors, votes], dim=1), self.softness)
        return vectors, sparsity


def _shorten(vectors: Tensor, softness: float) -> Tensor:
    return vectors * ((1 + softness) / (vectors.square().sum(1, keepdim=True) + softness + _TINY)).sqrt()


def fit_transforms(
    embeddings: Tensor, codes: Tensor, settings: Sequence[Setting], n_reference: int
) -> Iterator[Transform]:
    """One transform a setting, from shuffled `[N, D]` float32 embeddings of about unit scale."""
    _, codes, sizes = codes.unique(return_inverse=True, return_counts=True)
    mean = embeddings.mean(0)
    centred = embeddings - mean
    residuals = centred - (sum_by(codes, centred, len(sizes)) / sizes[:, None])[codes]
    total = inner_products(centred.T, centred.T).double() / len(centred)
    within, axes = torch.linalg.eigh(
        inner_products(residuals.T, residuals.T).double() / (len(centred) - len(sizes))
    )
    within = within.clamp(min=0) + _NOISE_SHARE * total.diagonal().mean() + _TINY

    projections = {}
    for shrinkage in {setting.shrinkage for setting in settings}:
        whitening = axes / torch.lerp(within, within.mean(), shrinkage).sqrt()
        spread, rotation = torch.linalg.eigh(whitening.T @ total @ whitening)
        spread = spread.clamp(min=_TINY)
        gain = spread / (spread + 2)  # as in PLDA, fade the directions that hold little but noise
        projections[shrinkage] = (
            (whitening @ rotation * (gain / (gain @ spread)).sqrt()).T.float().contiguous()
        )

    for shrinkage, softness, voting in settings:
        reference = _shorten(inner_products(centred[:n_reference], projections[shrinkage]), softness)
        votes = reference.new_empty(0, len(reference))
        if voting:
            kernel = squared_distances(reference, reference).neg_().exp_()
            kernel.diagonal().add_(_VOTE_RIDGE)
            targets = one_hot(codes[:n_reference], len(sizes)).float()
            votes = torch.cholesky_solve(targets, torch.linalg.cholesky(kernel)).T.contiguous()
        yield Transform(mean, projections[shrinkage], reference, votes, softness)


def candidate_settings(voting: bool) -> list[Setting]:
    return [Setting(*shape, votes) for shape, votes in product(_SHAPES, {False, voting})]
