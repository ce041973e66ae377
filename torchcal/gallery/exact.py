"""Exact nearest neighbours: by faiss for small searches on a CPU, and otherwise on tiles."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core.precision import inner_products, rounding_bound, squared_norms
from ..tiles.walk import tile_shape
from .approximate import smallest_products

# faiss has the least overhead; past these sizes the tiles are faster, on a CPU too.
_FAISS_QUERIES, _FAISS_NUMBERS = 32, 2**22


class ExactIndex:
    """Finds rows that include a query's `k` nearest, for the caller to score exactly.

    Distance and product both rank like one inner product: `|p|² − 2 q·p` is `[−2q, 1]·[p, |p|²]`.

    Args:
        points: `[N, D]`, centred.
        by_product: rank by the largest inner product, not by the smallest distance.
    """

    def __init__(self, points: Tensor, by_product: bool) -> None:
        squares = squared_norms(points)
        self.by_product, self.longest = by_product, float(squares.max()) ** 0.5
        self.operand = pad(points.float(), (0, 1))
        if not by_product:
            self.operand[:, -1] = squares
        self.rounding = rounding_bound(points.shape[1], torch.float32)

    def search(self, queries: Tensor, k: int) -> Tensor:
        """`[B, k + a few]` rows."""
        n_candidates = min(len(self.operand), k + 4 + k // 16)
        if n_candidates == len(self.operand):
            return torch.arange(n_candidates, device=queries.device).expand(len(queries), -1)
        factors = pad(queries.float() * -2, (0, 1), value=1.0)
        small = queries.is_cpu and len(queries) < _FAISS_QUERIES and self.operand.numel() < _FAISS_NUMBERS
        keys, rows = (smallest_products if small else tiled_search)(factors, self.operand, n_candidates)
        # Where float32 could have left a true neighbour out of the candidates, search again in float64.
        lengths = torch.linalg.vector_norm(queries, dim=1)
        sizes = (
            lengths * self.longest
            if self.by_product
            else torch.addcmul(keys[:, -1], lengths, lengths, value=2)
        )
        sure = (keys[:, -1] - keys[:, k - 1] >= self.rounding * sizes) & (rows[:, -1] >= 0)
        if not sure.all():
            factors = pad(queries[~sure].double() * -2, (0, 1), value=float(not self.by_product))
            rows[~sure] = tiled_search(factors, self.operand, n_candidates, precise=True)[1]
        return rows


def tiled_search(factors: Tensor, operand: Tensor, k: int, precise: bool = False) -> tuple[Tensor, Tensor]:
    """The `[B, k]` smallest inner products, in rising order, and their rows.

    `precise` works in float64, for which it has to compute the operand's last column again.
    """
    height, width = tile_shape(factors.device)
    strips = factors.split(height // 4)
    best: list[Any] = [None] * len(strips)
    step = max(
        k, width * (32 if factors.is_cpu else 4) * (1 if precise else max(1, height // 4 // len(factors)))
    )
    for start in range(0, len(operand), step):
        part = operand[start : start + step]
        if precise:
            part = part.double()
            part[:, -1] = squared_norms(part[:, :-1])
        for i, strip in enumerate(strips):
            keys, rows = _smallest(inner_products(part, strip), k)
            rows = rows + start
            if start:
                keys, rows = torch.cat([best[i][0], keys], dim=1), torch.cat([best[i][1], rows], dim=1)
            keys, kept = keys.topk(k, largest=False)
            best[i] = keys, rows.gather(1, kept)
    return torch.cat([keys for keys, _ in best]), torch.cat([rows for _, rows in best])


def _smallest(keys: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The `k` smallest of each column of `[N, B]`, as `[B, k]`, and their rows.

    They lie in the `k` runs of rows with the smallest minima, and `amin` is far faster than `topk`.
    """
    n, run = len(keys), math.isqrt(len(keys) // (2 * k))
    if run < 3:
        return tuple(keys.T.contiguous().topk(min(k, n), largest=False, sorted=False))  # type: ignore[return-value]
    whole = n - n % run
    minima = keys[:whole].unflatten(0, (-1, run)).amin(1).T.contiguous()
    firsts = minima.topk(k, largest=False, sorted=False).indices * run
    rows = (firsts[:, :, None] + torch.arange(run, device=keys.device)).flatten(1)
    rows = torch.cat([rows, torch.arange(whole, n, device=keys.device).expand(len(rows), -1)], dim=1)
    values, kept = keys.T.gather(1, rows).topk(k, largest=False, sorted=False)
    return values, rows.gather(1, kept)
