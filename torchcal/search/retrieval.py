"""Search labelled queries, and note what calibration and reports need of the results."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.grouping import permutation
from ..data.copies import find_originals
from ..gallery.gallery import Gallery, Neighbours
from .confidence import CONTEXT, Retrieved

_DEPTH, _MAX_DEPTH = 128, 4096
_MATCHES_A_QUERY = 256
_KNOWN_A_RANK = 100  # labelled neighbours wanted at each rank, where gallery items fill up the rest
_MAX_GROUPS = 200


class Matches(NamedTuple):
    """The scores behind the guarantees. One that an approximate index missed is `inf`."""

    nearest: Tensor  # [B]: the score that `forward` puts first
    lowest: Tensor  # [B]: the lowest that it could put first, with any `k`
    gaps: Tensor  # [E]: for queries whose class is enrolled, from the nearest to the best true match
    scores: Tensor  # [M]: of their true matches
    weights: Tensor  # [M]: adding up to 1 for each query


def depth_of(gallery: Gallery) -> int:
    """How many neighbours calibration looks at, and an approximate index offers to a match set."""
    largest = int(gallery.sizes.max()) if gallery.classes else len(gallery) // 8
    return min(len(gallery), max(_DEPTH, min(4 * largest, _MAX_DEPTH)))


def context_of(gallery: Gallery, queries: Tensor, k: int = 0) -> Neighbours:
    return gallery.search(queries, min(len(gallery), max(k, CONTEXT)))


def sets_within(gallery: Gallery, queries: Tensor, limit: float, from_nearest: bool) -> list[Tensor]:
    """Each query's rows whose score, or gap to the nearest, is at most `limit`; at least its nearest."""
    sets: list[Tensor] = [queries] * len(queries)
    pending = torch.arange(len(queries), device=queries.device)
    # An approximate index is searched exactly as deep as in calibration, so that its misses are counted.
    depth = min(len(gallery), 4 * CONTEXT) if gallery.exact else depth_of(gallery)
    while len(pending):
        unfinished = []
        for part in pending.split(1 + 2**20 // depth):
            rows, scores = gallery.search(queries[part], depth, complete=False)
            kept = ~((scores - scores[:, :1] if from_nearest else scores).double() > limit) & (rows >= 0)
            if (lost := rows[:, 0] < 0).any():
                rows[lost, :1] = gallery.search(queries[part[lost]], 1).rows
            done = ~kept[:, -1] | (not gallery.exact or depth == len(gallery))
            kept[:, 0] = True
            found = rows[done][kept[done]].split(kept[done].sum(1).tolist())
            for query, own in zip(part[done].tolist(), found, strict=True):
                sets[query] = own
            unfinished.append(part[~done])
        pending, depth = torch.cat(unfinished), min(len(gallery), 8 * depth)
    for query in (~queries.isfinite().all(1)).nonzero()[:, 0].tolist():  # a broken query rules nothing out
        sets[query] = torch.arange(len(gallery), device=queries.device)
    return sets


def retrieve(
    gallery: Gallery, queries: Tensor, codes: Tensor, ranks: Tensor
) -> tuple[list[Retrieved], Matches]:
    """Search a labelled gallery for `[B, F]` features of classes `[B]`, which are −1 for strangers."""
    depth = depth_of(gallery)
    size = max(1, 2**19 // depth)
    retrieved, matches = [], []
    for part, classes in zip(queries.split(size), codes.split(size), strict=True):
        deep = gallery.search(part, depth, complete=False)
        near = (
            Neighbours(*(column[:, :CONTEXT] for column in deep))
            if gallery.exact
            else context_of(gallery, part)
        )
        later = ranks[CONTEXT:] - 1
        rows, scores = (torch.cat([a, b[:, later]], dim=1) for a, b in zip(near, deep, strict=True))
        match = gallery.codes[rows] == classes[:, None]
        retrieved += in_batches(Retrieved(part, Neighbours(rows, scores), match, rows >= 0, gallery))
        own = classes >= 0
        true = _true_matches(gallery, part[own], classes[own], Neighbours(deep.rows[own], deep.scores[own]))
        matches.append(Matches(near.scores[:, 0], near.scores[:, 0].minimum(deep.scores[:, 0]), *true))
    return retrieved, Matches(*map(torch.cat, zip(*matches, strict=True)))


def _true_matches(
    gallery: Gallery, queries: Tensor, codes: Tensor, deep: Neighbours
) -> tuple[Tensor, Tensor, Tensor]:
    if not len(codes):
        return queries[:, 0], queries[:, 0], queries[:, 0].double()
    best = deep.scores.where(gallery.codes[deep.rows] == codes[:, None], math.inf).amin(1)
    members = gallery.members(codes, _MATCHES_A_QUERY)
    scores = gallery.scores_at(queries, members)
    if gallery.exact:
        for row in best.isinf().nonzero()[:, 0].split(1 + 2**18 // int(gallery.sizes.max())):
            if len(row):
                everyone = gallery.members(codes[row], len(gallery))
                best[row] = gallery.scores_at(queries[row], everyone).where(everyone >= 0, math.inf).amin(1)
    else:
        found = deep.rows.sort().values
        places = torch.searchsorted(found, members).clamp(max=found.shape[1] - 1)
        scores = scores.where(found.gather(1, places) == members, math.inf)
    real = members >= 0
    weights = (real.double() / real.sum(1, keepdim=True))[real]
    return (best - deep.scores[:, 0]).nan_to_num(math.inf, math.inf), scores[real], weights


def pool_size(gallery: Gallery, n_labelled: int) -> int:
    """For an unlabelled gallery: the size of the galleries that labelled items are searched in, plus one."""
    return min(len(gallery) + 1, max(n_labelled, n_labelled**2 // _KNOWN_A_RANK))


def retrieve_among(gallery: Gallery, items: Tensor, codes: Tensor, ranks: Tensor) -> list[Retrieved]:
    """Search labelled items against each other, in galleries of about the unlabelled one's size.

    Too few items are joined by the gallery's own, which crowd and give context, but are not judged.
    """
    size, order = pool_size(gallery, len(items)), permutation(len(items), items.device)
    filler = gallery.features[permutation(len(gallery), items.device)[: max(0, size - len(items))]]
    if len(filler):
        # Labelled items are often drawn from the gallery itself, and must not meet their own copies.
        filler = filler[find_originals(torch.cat([items, filler]))[len(items) :] >= len(items)]
    retrieved = []
    for start in range(0, min(len(items), size * _MAX_GROUPS), size):
        group = order.roll(-start)[:size]  # the last one wraps around
        pool = gallery.exact_over(torch.cat([items[group], filler]))
        labels = torch.cat([codes[group], codes.new_full((len(filler),), -1)])
        depth = min(len(pool), int(ranks[-1]) + 1)
        for own in torch.arange(min(size, len(items) - start), device=items.device).split(2**19 // depth):
            found = pool.search(pool.features[own], depth)
            others = (
                (found.rows == own[:, None])
                .byte()
                .argsort(dim=1, stable=True)[:, (ranks - 1).clamp(max=depth - 2)]
            )
            neighbours = Neighbours(*(column.gather(1, others) for column in found))
            theirs = labels[neighbours.rows]
            retrieved += in_batches(
                Retrieved(pool.features[own], neighbours, theirs == labels[own, None], theirs >= 0, pool)
            )
    return retrieved


def in_batches(whole: Retrieved) -> list[Retrieved]:
    size = max(1, 2**21 // (whole.match.shape[1] * whole.queries.shape[1]))
    columns = (whole.queries, *whole.neighbours, whole.match, whole.known)
    parts = zip(*(column.split(size) for column in columns), strict=True)
    return [
        Retrieved(queries, Neighbours(rows, scores), match, known, whole.gallery)
        for queries, rows, scores, match, known in parts
    ]
