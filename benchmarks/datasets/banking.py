"""BANKING77: customers' questions, labelled by intent."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from . import models
from .reading import Arrays, read_table, rows_of

SPLITS = ["train", "test"]


def build(source: Path) -> Arrays:
    intents = json.loads((source / "categories.json").read_bytes())
    tables = [read_table(source / f"{split}.csv", ["text", "category"]) for split in SPLITS]
    questions = pd.concat(tables)
    labels = rows_of(questions["category"], intents, "the category")
    return {
        "embeddings": models.embed_texts(questions["text"].tolist()).astype(np.float16),
        "labels": labels,
        "split": np.arange(len(SPLITS), dtype=np.int8).repeat([len(table) for table in tables]),
        "split_names": np.array(SPLITS),
        "label_names": np.array(intents),
    }
