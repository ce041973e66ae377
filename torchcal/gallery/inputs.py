"""What `enroll` was given, kept by reference so that it can be embedded again after training."""

import os
from collections.abc import Iterator, Mapping, Sequence
from hashlib import blake2b
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from .._core.types import ProcessGroup
from ..data.batches import Batch, Data
from ..data.embedder import Embedder
from ..data.inputs import as_input, item_hashes
from ..data.labels import find_values
from ..data.samples import Items, labels_of
from .catalogue import FINGERPRINTS, Catalogue

_SAMPLED_ROWS = 16  # that show whether a buffer was overwritten
_UNKNOWN = 0  # the fingerprint of an input whose contents cannot be read


class EnrolledInputs:
    """One call's inputs. Copies of a wrapper share it, and nothing saves it: it is the user's raw data."""

    def __init__(self, data: Data, group: ProcessGroup | None, serials: range) -> None:
        is_used_up = isinstance(data.arguments[0], Iterator)
        self.data = None if is_used_up else data._replace(columns={})
        self.group, self.serials = group, serials
        self._contents = self._sample()

    @property
    def at_hand(self) -> bool:
        """False for a generator, and where the user has reused a buffer."""
        return self.data is not None and self._sample() == self._contents

    def _sample(self) -> list[int]:
        x = None if self.data is None else self.data.arguments[0]
        fields = x.values() if isinstance(x, Mapping) else [x]
        arrays = [array for array in fields if isinstance(array, Tensor | np.ndarray) and array.ndim]
        samples = [as_input(array[:: 1 + len(array) // _SAMPLED_ROWS]) for array in arrays]
        return [int(fingerprints_of(sample).sum()) for sample in samples]

    def __deepcopy__(self, memo: Any) -> "EnrolledInputs":
        return self


def read_with_fingerprints(embedder: Embedder, data: Data, group: ProcessGroup | None) -> Items:
    """Embed items to enrol. Their inputs' fingerprints find them again in whatever order they then come."""

    def read_batch(batch: Batch, n_before: int) -> Items:
        items = embedder.items_of(batch, n_before)
        if embedder.encoder is None:
            return items
        fingerprints = fingerprints_of(as_input(batch.parts[0]))
        if len(fingerprints) != len(items.embeddings):
            fingerprints = np.full(len(items.embeddings), _UNKNOWN)
        return items._replace(columns={FINGERPRINTS: fingerprints})

    items = embedder.read(data, group, read_batch)
    if not isinstance(items, Items):
        raise TypeError("expected items, but got listed pairs")
    return items


def fingerprints_of(x: Any) -> np.ndarray:
    """`[B]` integers that are equal for equal inputs, in any process."""
    if isinstance(x, Tensor):
        return item_hashes(x) if x.ndim and x.layout == torch.strided else np.zeros(0, np.int64)
    if isinstance(x, Mapping):
        fields = [prints for prints in map(fingerprints_of, x.values()) if len(prints)]
        return (
            np.sum(fields, axis=0) if len({len(prints) for prints in fields}) == 1 else np.zeros(0, np.int64)
        )
    return np.array([_fingerprint_of(item) for item in x] if isinstance(x, Sequence) else [], dtype=np.int64)


def _fingerprint_of(item: Any) -> int:
    if isinstance(item, Tensor):
        return int(item_hashes(item[None])[0])
    if isinstance(item, str | os.PathLike):
        contents = str(item).encode(errors="surrogatepass")
    elif hasattr(item, "tobytes"):  # an image or an array
        contents = item.tobytes()
    else:
        return _UNKNOWN
    return int.from_bytes(blake2b(contents, digest_size=8).digest(), signed=True)


def embed_again(embedder: Embedder, inputs: list[EnrolledInputs], catalogue: Catalogue) -> Tensor:
    """`[N, D]` embeddings of the catalogue's items, in its order, whatever has become of their labels."""
    items = [read_with_fingerprints(embedder, cast(Data, kept.data), kept.group) for kept in inputs]
    rows = _rows_by_fingerprint(items, catalogue)
    if rows is None:
        rows = _rows_by_order(items, inputs, catalogue)
    if rows is None:
        raise RuntimeError(
            "the gallery must be embedded again, since the encoder's weights have changed, but the inputs "
            "that enroll was given no longer hold its items: call enroll again"
        )
    embeddings = torch.cat([sample.embeddings for sample in items])
    return embeddings[torch.from_numpy(rows).to(embeddings.device)]


def _rows_by_fingerprint(items: list[Items], catalogue: Catalogue) -> np.ndarray | None:
    wanted = catalogue.fingerprints.numpy(force=True)
    if not len(wanted) or (wanted == _UNKNOWN).all() or any(FINGERPRINTS not in s.columns for s in items):
        return None
    offered = np.concatenate([sample.columns[FINGERPRINTS] for sample in items])
    order = offered.argsort(kind="stable")
    rows = order[np.searchsorted(offered[order], wanted).clip(max=len(order) - 1)]
    return rows if (offered[rows] == wanted).all() else None


def _rows_by_order(
    items: list[Items], inputs: list[EnrolledInputs], catalogue: Catalogue
) -> np.ndarray | None:
    """For inputs that differ at each reading, as random crops do. Only their labels can show the order."""
    if any(len(sample.embeddings) != len(kept.serials) for sample, kept in zip(items, inputs, strict=True)):
        return None
    offered = np.concatenate([np.asarray(kept.serials) for kept in inputs])
    serials = catalogue.serials.numpy(force=True)
    rows = np.searchsorted(offered, serials).clip(max=len(offered) - 1)
    if not (offered[rows] == serials).all():
        return None
    if catalogue.classes is None or any(sample.labels is None for sample in items):
        is_unchecked = not catalogue.fingerprints.any()
        return rows if is_unchecked and catalogue.classes is None else None
    labels = np.concatenate([labels_of(sample) for sample in items])[rows]
    codes = find_values(labels, catalogue.classes, catalogue.codes.device)
    return rows if codes.equal(catalogue.codes) else None
