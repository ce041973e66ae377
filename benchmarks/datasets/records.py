"""Abt-Buy, Amazon-Google and Cora, in the editions that the pyJedAI repository distributes."""

from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from . import models
from .reading import Arrays, read_table, rows_of

CITATION_FIELDS = ["title", "author", "venue", "year"]  # joined in this order to make a citation's text


def build_abt_buy(source: Path) -> Arrays:
    return _two_shops(source, "abt.csv", "buy.csv", text="name", separator="|")


def build_amazon_google(source: Path) -> Arrays:
    return _two_shops(source, "amazon.csv", "gp.csv", text="title", separator="#")


def _two_shops(source: Path, left_file: str, right_file: str, text: str, separator: str) -> Arrays:
    left = read_table(source / left_file, ["id", text], separator)
    right = read_table(source / right_file, ["id", text], separator)
    matches = read_table(source / "gt.csv", ["D1", "D2"], separator)
    left_rows = rows_of(matches["D1"], left["id"], f"{left_file}'s record")
    right_rows = rows_of(matches["D2"], right["id"], f"{right_file}'s record")
    return {
        "left": models.embed_texts(left[text].tolist()).astype(np.float16),
        "right": models.embed_texts(right[text].tolist()).astype(np.float16),
        "matches": np.column_stack([left_rows, right_rows]),
    }


def build_cora(source: Path) -> Arrays:
    citations = read_table(source / "cora.csv", ["Entity Id", *CITATION_FIELDS], "|")
    matches = read_table(source / "cora_gt.csv", ["first", "second"], "|", header=False)
    first, second = (rows_of(matches[side], citations["Entity Id"], "citation") for side in matches)
    # The source lists matching pairs. A paper is all the citations that they link.
    links = coo_array((np.ones(len(matches)), (first, second)), shape=(len(citations), len(citations)))
    _, papers = connected_components(links, directed=False)
    texts = citations[CITATION_FIELDS].agg(" ".join, axis="columns").tolist()
    return {"embeddings": models.embed_texts(texts).astype(np.float16), "labels": papers.astype(np.int32)}
