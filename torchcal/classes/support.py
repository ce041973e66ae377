"""Distances from queries to the classes of a support set."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..gallery.gallery import Gallery
from ..scores.geometric import Geometric


class Support:
    """A labelled gallery, laid out for questions about every class at once.

    It works in float64, so that a query's result does not depend on the batch around it.
    """

    def __init__(self, gallery: Gallery) -> None:
        self.scorer: Geometric = gallery.scorer
        self.features, self.codes, self.centre = gallery.features, gallery.codes, gallery.centre.double()
        self.means = self._prepare(gallery.class_means)
        # A mean of n examples is (1 + 1/n) times as far, in square, from a new member as the true centre.
        sizes = gallery.sizes.double()
        self.sharpness = torch.ones_like(sizes) if self.scorer.by_product else sizes / (sizes + 1)

        # Classes are padded to rectangles in groups of like size, which wastes at most half of each.
        codes = gallery.codes.numpy(force=True)
        counts, order = np.bincount(codes), np.append(codes.argsort(kind="stable"), len(codes))
        starts, groups = counts.cumsum() - counts, np.ceil(np.log2(counts))
        self.shapes, layout = [], []
        for group in np.unique(groups):
            steps = np.arange(counts[groups == group].max())[:, None]
            layout.append(
                order[np.where(steps < counts[groups == group], starts[groups == group] + steps, -1)].ravel()
            )
            self.shapes.append((len(steps), int((groups == group).sum())))
        rows = torch.from_numpy(np.concatenate(layout)).to(self.codes.device)
        vectors, own = self._prepare(gallery.features[rows.clamp(max=len(codes) - 1)])
        self.items = vectors, own.where(rows < len(codes), math.inf)
        self.places = rows.argsort()[: len(codes)]  # of the gallery's items in that layout
        self.class_order = torch.from_numpy(groups.argsort(kind="stable").argsort()).to(self.codes.device)

    def class_energies(self, features: Tensor) -> Tensor:
        """`[B, C]`: two parts the energy to the class's mean, and one part that to its nearest example.

        Means win with few examples a class and neighbours with many; this blend is near the best in both.
        """
        queries = self._prepare(features)
        nearest = (
            self._smallest_by_class(_partial_energies(queries, self.items), 1)[:, :, 0] + queries[1][:, None]
        )
        to_means = _partial_energies(queries, self.means).add_(queries[1][:, None])
        return nearest.addcmul_(to_means, self.sharpness, value=2).div_(3)

    def scores(self, features: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """`[B, N]` against the items, and the `[B, C, k]` smallest by class."""
        queries = self._prepare(features)
        scores = self._scores_of(_partial_energies(queries, self.items), queries)
        return scores.index_select(1, self.places), self._smallest_by_class(scores, k)

    def nearest_others(self, features: Tensor, rows: Tensor, k: int) -> Tensor:
        """`[B, C, k]`: the smallest scores by class of the items in `[B]` rows, each without itself."""
        queries = self._prepare(features)
        energies = _partial_energies(queries, self.items).scatter_(1, self.places[rows, None], math.inf)
        return self._scores_of(self._smallest_by_class(energies, k).flatten(1), queries).unflatten(1, (-1, k))

    def _scores_of(self, partial: Tensor, queries: tuple[Tensor, Tensor]) -> Tensor:
        """Finish `[B, M]` partial energies, in place. Copies come out exactly 0 apart."""
        energies = partial.add_(queries[1][:, None])
        noise = 1e-13 * queries[0].square().sum(1, keepdim=True)
        return self.scorer.score_of(energies.masked_fill_(energies <= noise, 0.0))

    def _smallest_by_class(self, values: Tensor, k: int) -> Tensor:
        """`[B, C, k]` in rising order; `inf` where a class has fewer than `k` items."""
        parts = []
        for part, shape in zip(
            values.split([rows * columns for rows, columns in self.shapes], 1), self.shapes, strict=True
        ):
            own = part.unflatten(1, shape)
            if k == 1:
                parts.append(own.amin(1)[:, :, None])
            else:
                smallest = own.mT.topk(min(k, shape[0]), largest=False).values
                parts.append(pad(smallest, (0, k - smallest.shape[2]), value=math.inf))
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1).index_select(1, self.class_order)

    def _prepare(self, features: Tensor) -> tuple[Tensor, Tensor]:
        vectors, offsets = self.scorer.split(features.double())
        vectors = vectors - self.centre
        own = vectors.square().sum(1)
        return vectors, own if offsets is None else own + offsets


def _partial_energies(queries: tuple[Tensor, Tensor], others: tuple[Tensor, Tensor]) -> Tensor:
    """`[B, N]`, less each query's own term."""
    return torch.addmm(others[1], queries[0], others[0].T, alpha=-2)
