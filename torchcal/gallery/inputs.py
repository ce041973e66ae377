"""What `enroll` was given, kept by reference so that it can be embedded again after training."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from .._core.types import ProcessGroup
from ..data.batches import Data
from ..data.inputs import as_input, item_hashes

_SAMPLED_ROWS = 16  # that show whether a buffer was overwritten


class EnrolledInputs:
    """One call's inputs. Copies of a wrapper share it, and nothing saves it: it is the user's raw data."""

    def __init__(self, data: Data | None = None, group: ProcessGroup | None = None) -> None:
        is_used_up = data is not None and isinstance(data.arguments[0], Iterator)
        self.data = None if is_used_up else data
        self.group = group
        self._contents = self._sample()

    @property
    def at_hand(self) -> bool:
        """False for a generator, after a load, and where the user has reused a buffer."""
        return self.data is not None and self._sample() == self._contents

    def _sample(self) -> list[int]:
        x = None if self.data is None else self.data.arguments[0]
        fields = x.values() if isinstance(x, Mapping) else [x]
        arrays = [array for array in fields if isinstance(array, Tensor | np.ndarray) and array.ndim]
        return [
            int(item_hashes(as_input(array[:: 1 + len(array) // _SAMPLED_ROWS])).sum()) for array in arrays
        ]

    def __deepcopy__(self, memo: Any) -> "EnrolledInputs":
        return self
