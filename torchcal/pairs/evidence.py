"""What pairs are calibrated on, whether it came from labelled items, listed pairs or bare scores."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..tiles.histogram import PairSample


class Evidence(NamedTuple):
    """The conformal tables come in layers of `K` clusters, and a p-value is the largest over the layers.

    There is a layer for each reading of copies, and for listed pairs one for each side that decides.
    """

    tables: PairSample  # of all layers: table `k` of layer `l` is number `l * K + k`
    reserves: Tensor  # [layers * K, 2]
    units: list[tuple[int, str]]  # for each hypothesis, how many of what it takes to back a rate
    merged_into: Tensor  # [K]: the cluster whose table each one uses
    for_curve: PairSample  # one reading, by cluster, with both kinds at their true shares
    n_independent: float  # what the rarer kind is worth to the curve, in independent observations
    has_copies: bool  # whether there is a second reading, in which `units` are counted


def joined(samples: Sequence[PairSample]) -> PairSample:
    return samples[0] if len(samples) == 1 else PairSample(*map(torch.cat, zip(*samples, strict=True)))


def layered(layers: Sequence[PairSample], n_clusters: int) -> PairSample:
    """One sample of the layers, each of which numbers its tables by cluster."""
    return joined([layer._replace(table=layer.table + i * n_clusters) for i, layer in enumerate(layers)])


def has_both_kinds(same: Tensor) -> bool:
    return bool(same.any() & ~same.all())
