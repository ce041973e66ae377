"""Labelled queries, and which of them count under each reading of the data."""

from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from .._core.chunks import in_chunks, rows_per_chunk
from .._core.grouping import permutation, sum_by
from .._core.precision import widen
from ..data.copies import find_originals, is_first
from ..data.labels import NO_CLASS, find_labels, number_labels, number_values
from ..data.samples import Items, labels_of
from ..data.splits import draw_units, set_aside
from ..scores.geometric import Geometric
from .catalogue import Catalogue, is_among
from .gallery import Change, Gallery

_ROUNDINGS = 16  # times the usual allowance, since a score's last bits depend on the batch's shape


class Queries(NamedTuple):
    """`[Q]` of each. A query's matches are its class's items, or else those that it lists as relevant."""

    features: Tensor
    codes: Tensor  # among the gallery's classes; −1 for a stranger
    labels: np.ndarray | None
    sources: np.ndarray | None
    relevant: np.ndarray | None  # an array of ids for each

    @classmethod
    def of(cls, items: Items, gallery: Gallery) -> "Queries":
        features, relevant = gallery.scorer.features(items.embeddings), items.columns.get("relevant")
        codes = torch.full((len(features),), NO_CLASS, device=features.device)
        if relevant is None and gallery.classes is not None:
            codes = find_labels(labels_of(items), gallery.classes, features.device)
        return cls(features, codes, items.labels, items.columns.get("sources"), relevant)

    def take(self, rows: Tensor | slice) -> "Queries":
        array_rows = rows if isinstance(rows, slice) else rows.numpy(force=True)
        arrays = (None if array is None else array[array_rows] for array in self[2:])
        return Queries(self.features[rows], self.codes[rows], *arrays)


class Roles(NamedTuple):
    """What each calibration query may be used for. `[Q]` of each.

    Every rate holds under two readings. One counts each query. The cautious one counts only distinct
    queries that are neither enrolled nor seen by a fit, and those of one class and source as one unit.
    """

    counted: Tensor  # in the cautious reading
    aside: Tensor  # to fit whatever a guaranteed score depends on
    held_out: Tensor  # from that fit, to set thresholds
    units: Tensor | None  # numbers that queries of one class and source share

    def take(self, rows: Tensor) -> "Roles":
        return Roles(*(None if column is None else column[rows] for column in self))  # type: ignore[arg-type]

    def weights(self) -> Tensor:
        """`[Q]` in the cautious reading. Each unit weighs 1."""
        weights = self.counted.double()
        if self.units is None or not len(weights):
            return weights
        totals = sum_by(self.units, weights, int(self.units.max()) + 1)
        return weights / totals[self.units].clamp(min=1)

    def independent(self) -> Tensor:
        """`[Q]`: one seeded query of each unit of the cautious reading, for a binomial bound."""
        if self.units is None or not len(self.units):
            return self.counted
        n_queries = len(self.units)
        draws = permutation(n_queries, self.units.device).where(self.counted, n_queries)
        lowest = draws.new_full((int(self.units.max()) + 1,), n_queries)
        lowest.scatter_reduce_(0, self.units, draws, "amin")
        return self.counted & (draws == lowest[self.units])


def both_readings(cautious: Tensor, weights: Tensor | None = None) -> Tensor | None:
    """Weights for `ConformalHead.assign`, from the `[M]` of `Roles.weights` and the scores' own."""
    if (cautious == 1).all():
        return weights
    weights = torch.ones_like(cautious) if weights is None else weights
    return torch.stack([weights, weights * cautious])


def units_of(*columns: np.ndarray, device: torch.device) -> Tensor:
    """`[Q]` numbers that rows share if they agree in every column. A row with a gap shares none."""
    numbers = torch.stack([number_values(column, device)[1] for column in columns], dim=1)
    return _numbered(numbers, has_gap=(numbers == NO_CLASS).any(1))


def class_units(labels: np.ndarray, device: torch.device) -> Tensor:
    """`[Q]` numbers that the queries of a class share. One whose label is missing shares none."""
    codes = number_labels(labels, device)[1]
    return _numbered(codes[:, None], has_gap=codes == NO_CLASS)


def _numbered(keys: Tensor, has_gap: Tensor) -> Tensor:
    unshared = torch.arange(len(keys), device=keys.device).where(has_gap, -1)
    return torch.cat([keys, unshared[:, None]], dim=1).unique(dim=0, return_inverse=True)[1]


def split_roles(items: Items, originals: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """`[Q]` masks of those set aside and those held out. Copies and units stay out of each other's way."""
    if "sources" not in items.columns:
        return set_aside(originals, share)
    columns = [items.columns["sources"], *([] if items.labels is None else [items.labels])]
    drawn = draw_units(units_of(*columns, device=originals.device)[originals], share)
    return drawn & is_first(originals), ~drawn


def relevant_rows(relevant: np.ndarray, catalogue: Catalogue, strict: bool = False) -> Tensor:
    """`[Q, M]` rows of each query's relevant items, padded with −1. `strict` refuses an unknown id."""
    lists = [dict.fromkeys(ids.tolist()) for ids in relevant]
    if strict and any(
        len(ids) == len(catalogue) > 2 and names.keys() <= {0, 1}
        for ids, names in zip(relevant, lists, strict=True)
    ):
        raise ValueError("relevant must list each query's ids, but looks like a mask over the gallery")
    ids = list({name: None for names in lists for name in names})
    row_of = dict(zip(ids, catalogue.rows_of_ids(ids).tolist(), strict=True))
    unknown = [name for name, row in row_of.items() if row < 0]
    if strict and unknown:
        raise ValueError(
            f"relevant names {len(unknown):,} ids that are not enrolled, such as {unknown[0]!r}. Without "
            "ids= on enroll, an item's id is its place in the order of enrolment"
        )
    rows = np.full((len(lists), max([1, *map(len, lists)])), -1)
    for query, names in enumerate(lists):
        rows[query, : len(names)] = [row_of[name] for name in names]
    return torch.from_numpy(rows).to(catalogue.serials.device)


def copies_of_enrolled(queries: Queries, gallery: Gallery) -> Tensor:
    """`[Q]`: which queries are one of their own matches over again."""
    if queries.relevant is None:
        rows = gallery.catalogue.rows_of_classes(queries.codes) if gallery.classes else queries.codes[:0]
        item_groups, query_groups = gallery.codes[rows], queries.codes
    else:
        listed = relevant_rows(queries.relevant, gallery.catalogue)
        rows, item_groups = listed[listed >= 0], (listed >= 0).nonzero()[:, 0]
        query_groups = torch.arange(len(listed), device=listed.device)
    if not len(rows):
        return torch.zeros_like(queries.codes, dtype=torch.bool)
    together = torch.cat([gallery.table.take(rows), queries.features])
    return find_originals(together, torch.cat([item_groups, query_groups]))[len(rows) :] < len(rows)


def rematch(queries: Queries, change: Change, catalogue: Catalogue) -> tuple[Queries, Tensor]:
    """The queries with their codes after a change, and `[Q]` whether their true matches came or went."""
    if queries.relevant is not None:
        changed_ids = set(change.ids.tolist())
        rematched = [not changed_ids.isdisjoint(ids.tolist()) for ids in queries.relevant]
        return queries, queries.codes.new_tensor(rematched, dtype=torch.bool)
    codes, classes = change.recode[queries.codes], catalogue.classes or []
    if len(classes) >= len(change.recode):  # new classes, whose queries were strangers
        (strangers,) = (codes == NO_CLASS).nonzero(as_tuple=True)
        code_of = {classes[code]: code for code in change.classes.tolist()}
        labels = cast(np.ndarray, queries.labels)[strangers.numpy(force=True)].tolist()
        codes[strangers] = codes.new_tensor([code_of.get(label, NO_CLASS) for label in labels])
    lost_class = (codes == NO_CLASS) & (queries.codes != NO_CLASS)
    return queries._replace(codes=codes), lost_class | is_among(codes, change.classes, len(classes))


def within_reach(queries: Tensor, reach: Tensor, change: Change, scorer: Geometric) -> Tensor:
    """`[Q]`: whether a changed item scores at most `[Q]` `reach` against each of `[Q, F]` features."""
    if not len(change.features):
        return torch.zeros_like(reach, dtype=torch.bool)

    def lowest_score(features: Tensor) -> Tensor:
        return scorer(features[:, None], change.features).amin(1)

    lowest = in_chunks(lowest_score, rows_per_chunk(change.features.numel(), reach.device), queries)
    return lowest <= widen(reach, _ROUNDINGS)
