"""Seeded splits that keep what is learned apart from what judges it."""

import torch
from torch import Tensor

from .._core.grouping import by_first_appearance, permutation
from .copies import is_first, originals_of
from .labels import NO_CLASS, number_labels, number_values
from .samples import AnySample, Items, Sample, take


def draw_units(units: Tensor, share: float) -> Tensor:
    """`[N]`: true for the rows of a seeded `share` of the units, such as classes or distinct items."""
    numbers = by_first_appearance(units)
    n_units = int(numbers.max()) + 1
    return permutation(n_units, units.device)[numbers] < round(share * n_units)


def set_aside(originals: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Two `[N]` masks: distinct items to learn from, and the rows that remain for a conformal step.

    The first rows among those that remain are other items than were set aside, which serves the reading
    that counts each item once. All that remain are a random share of the rows, which serves the other:
    sending all copies of a common item to one side would misstate how common it is.
    """
    firsts = is_first(originals)
    drawn = torch.empty_like(firsts)
    for rows in (firsts, ~firsts):  # apart, so that copies do not change which items are drawn
        n_rows = int(rows.sum())
        drawn[rows] = permutation(n_rows, rows.device) < round(share * n_rows)
    return drawn & firsts, ~drawn


def split(sample: Sample, share: float, by_class: bool = False) -> tuple[Sample, Sample]:
    """A seeded `share` of the distinct items, or of whole classes, and the rest.

    Copies stay together, and so do items with the same label and source.
    """
    drawn = draw_units(_units_of(sample, by_class), share)
    return take(sample, drawn), take(sample, ~drawn)


def _units_of(sample: AnySample, by_class: bool) -> Tensor:
    if (
        not isinstance(sample, Items)
        or sample.labels is None
        or not (by_class or "sources" in sample.columns)
    ):
        return originals_of(sample)
    device = sample.embeddings.device
    codes = number_labels(sample.labels, device)[1]
    if by_class:
        return codes
    names, sources = number_values(sample.columns["sources"], device)
    bursts = (codes - NO_CLASS) * len(names) + sources
    return bursts.where(sources != NO_CLASS, -1 - originals_of(sample))
