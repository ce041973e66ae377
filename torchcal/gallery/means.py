"""The mean of each class, kept current as items come and go."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.chunks import evenly_spaced, rows_per_chunk
from .._core.outliers import outlier_fences, robust_centre
from ..data.labels import NO_CLASS
from ..state.constants import OUTLIER_WEIGHT
from .catalogue import Catalogue
from .rows import Rows

_RADIUS_SAMPLE = 2**13  # items that show how far out the bulk reaches


class ClassMeans(NamedTuple):
    table: Rows  # [C, F]
    origin: Tensor
    reach: Tensor  # from the origin, past which an item is an outlier

    @classmethod
    def of(
        cls, features: Tensor, codes: Tensor, n_classes: int, reach_in_medians: float | None
    ) -> "ClassMeans":
        """`reach_in_medians` replaces the usual rule for outliers by a multiple of the median radius."""
        sample = evenly_spaced(features, _RADIUS_SAMPLE)
        origin = robust_centre(sample)
        radii = (sample - origin).norm(dim=1)
        reach = outlier_fences(radii)[1] if reach_in_medians is None else reach_in_medians * radii.median()
        blank = cls(Rows.of(features), origin, reach)
        return blank._replace(table=Rows.of(blank.average(features, codes, n_classes)))

    def average(self, features: Tensor, groups: Tensor, n_groups: int) -> Tensor:
        """`[G, F]` means of `[M, F]` features. Group −1 is left out."""
        # In float64, so that a mean does not depend on the order of its items.
        sums = features.new_zeros(n_groups + 1, features.shape[1], dtype=torch.float64)
        totals = sums.new_zeros(n_groups + 1, 1)
        size = rows_per_chunk(2 * features.shape[1], features.device)
        for vectors, places in zip(features.split(size), (groups - NO_CLASS).split(size), strict=True):
            is_outlier = (vectors - self.origin).norm(dim=1, keepdim=True) > self.reach
            weights = torch.ones_like(is_outlier, dtype=torch.float64).masked_fill_(
                is_outlier, OUTLIER_WEIGHT
            )
            sums.index_add_(0, places, vectors * weights)
            totals.index_add_(0, places, weights)
        return (sums[1:] / totals[1:]).to(features.dtype)

    def updated(self, features: Rows, catalogue: Catalogue, recode: Tensor, changed: Tensor) -> "ClassMeans":
        """With the classes renumbered, and new means for the sorted codes in `changed`."""
        slots = recode.new_zeros(len(catalogue.sizes) + 1)  # the last takes the classes that are gone
        slots[recode[:-1]] = self.table.every_slot()
        slots[changed] = self.table.n_slots + torch.arange(len(changed), device=slots.device)
        rows = catalogue.rows_of_classes(changed)
        groups = torch.searchsorted(changed, catalogue.codes[rows])
        tail = torch.cat([self.table.tail, self.average(features.take(rows), groups, len(changed))])
        return self._replace(table=Rows(self.table.base, tail, slots[:-1]))
