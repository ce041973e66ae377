"""Every call into faiss. It is imported on first use, and only ever handed NumPy arrays."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

# faiss's own defaults, 1 and 16, miss too many neighbours to back a usual error rate.
_PROBES, _HNSW_BREADTH = 8, 64


@contextmanager
def _faiss() -> Iterator[Any]:
    """faiss, on as many threads as torch. That is one in a loader's forked worker, where more would hang."""
    import faiss

    threads = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(torch.get_num_threads())
    try:
        yield faiss
    finally:
        faiss.omp_set_num_threads(threads)


def _array(vectors: Tensor) -> np.ndarray:
    return np.ascontiguousarray(vectors.numpy(force=True), dtype=np.float32)


def smallest_products(factors: Tensor, operand: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The `[B, k]` smallest inner products, in rising order, and their rows."""
    with _faiss() as faiss:
        products, rows = faiss.knn(-_array(factors), _array(operand), k, faiss.METRIC_INNER_PRODUCT)
    return torch.from_numpy(-products), torch.from_numpy(rows)


class ApproximateIndex:
    """An index from a factory string. It is never changed once built."""

    def __init__(self, index: Any, parameters: str) -> None:
        self.index, self.parameters = index, parameters
        # Always set again, since faiss does not save them all.
        with _faiss() as faiss, _explained(f"search_parameters={parameters!r} do not fit this index"):
            faiss.ParameterSpace().set_index_parameters(index, parameters)

    def __reduce__(self) -> Any:
        return self.unpack, (self.pack(), self.parameters)

    @classmethod
    def build(cls, points: Tensor, factory: str, parameters: str, by_product: bool) -> "ApproximateIndex":
        with _faiss() as faiss:
            with _explained(
                f"index={factory!r} is not a faiss factory string for dimension {points.shape[1]}"
            ):
                metric = faiss.METRIC_INNER_PRODUCT if by_product else faiss.METRIC_L2
                index = faiss.index_factory(points.shape[1], factory, metric)
            if (inverted := faiss.try_extract_index_ivf(index)) is not None:
                inverted.nprobe, inverted.cp.min_points_per_centroid = _PROBES, 1
            if hasattr(index, "hnsw"):
                index.hnsw.efSearch = _HNSW_BREADTH
            built = cls(index, parameters)
            with _explained(
                f"cannot train index={factory!r} on {len(points):,} vectors, which may be too few: "
                'enroll more at once, or use index="Flat"'
            ):
                index.train(_array(points))
            with _explained(f"index={factory!r} cannot take these vectors"):
                index.add(_array(points))
        return built

    def extended(self, points: Tensor) -> "ApproximateIndex | None":
        """A copy with more points; None for a kind that cannot grow, such as NSG."""
        extended = copy.copy(self)
        with _faiss(), suppress(RuntimeError):
            extended.index.add(_array(points))
            return extended
        return None

    def search(self, queries: Tensor, k: int) -> Tensor:
        """`[B, k]` rows, with −1 where it found too few."""
        with _faiss():
            return torch.from_numpy(self.index.search(_array(queries), k)[1]).to(queries.device)

    def pack(self) -> Tensor:
        with _faiss() as faiss:
            return torch.from_numpy(faiss.serialize_index(self.index))

    @classmethod
    def unpack(cls, packed: Tensor, parameters: str) -> "ApproximateIndex":
        with _faiss() as faiss:
            return cls(faiss.deserialize_index(packed.numpy(force=True)), parameters)


@contextmanager
def _explained(problem: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ValueError(f"{problem} (faiss: {str(error).strip().rsplit('failed: ', 1)[-1]})") from error
