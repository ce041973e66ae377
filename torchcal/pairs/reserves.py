"""Weights and reserves for pairs that share their items."""

import torch
from torch import Tensor

from .._core.grouping import sum_by


def item_weights(labels: Tensor) -> Tensor:
    """`[2, N]` factors that make classes count equally: a pair weighs the product of its items'.

    Row 0 gives a non-matching pair `1 / (n_a n_b)`, and row 1 a matching pair `1 / (n_c (n_c − 1))`.
    """
    sizes = labels.bincount()[labels].double()
    return torch.stack([1 / sizes, (sizes * (sizes - 1)).clamp(min=1).rsqrt()])


def pair_reserves(labels: Tensor, clusters: Tensor, n_clusters: int, new_classes: bool) -> Tensor:
    """The most weight that a test pair could add to each table of ordered calibration pairs.

    Args:
        labels: `[N]` classes, numbered from 0 without gaps.
        clusters: `[N]` clusters. A pair is filed under its first item's.
        n_clusters: how many there are; 1 without clustering.
        new_classes: whether test pairs come from classes that calibration never saw.

    Returns:
        `[K, 2]`, for the hypotheses "different" and "same".
    """
    sizes = labels.bincount().double()
    if new_classes:
        different = 2 * (len(sizes) + 1) + 2 * sum_by(clusters, 1 / sizes[labels], n_clusters)
        return torch.stack([different, torch.ones_like(different)], dim=1)
    cells, cell_sizes = (labels * n_clusters + clusters).unique(return_counts=True)
    largest_cell = cell_sizes.new_zeros(n_clusters).scatter_reduce(0, cells % n_clusters, cell_sizes, "amax")
    different = 2 * len(labels) + 2 * clusters.bincount(minlength=n_clusters).double() + 2
    return torch.stack([different, 2 * sizes.max() + 2 * largest_cell.double() + 2], dim=1)
