"""What the sources' readers share."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

Arrays = dict[str, np.ndarray]  # the contents of one .npz file


def read_table(path: Path, columns: list[str], separator: str = ",", header: bool = True) -> pd.DataFrame:
    """The named columns, as text: a product called "NA" is not a missing value."""
    names = None if header else columns
    try:
        return pd.read_csv(path, sep=separator, names=names, usecols=columns, dtype=str, na_filter=False)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def rows_of(wanted: pd.Series, known: pd.Series | Sequence[str], what: str) -> np.ndarray:
    """Where each of the `wanted` ids stands among the `known` ones."""
    rows = pd.Index(known).get_indexer(wanted)
    if (rows < 0).any():
        raise ValueError(f"the labels name {what} {wanted[rows < 0].iloc[0]!r}, which the source lacks")
    return rows.astype(np.int32)
