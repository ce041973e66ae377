"""The Cranfield collection: abstracts on aeronautics, queries and relevance judgements."""

import re
from pathlib import Path

import numpy as np

from . import models
from .reading import Arrays, read_table, rows_of

DOCUMENT_WORDS = 40  # the published tables use this much of each abstract, which opens with its title
RELEVANT_GRADES = ["1", "2", "3", "4"]  # the only other grade, -1, marks a document of no interest
CANDIDATES = 10  # the length of `top10`


def build(source: Path) -> Arrays:
    documents = [" ".join(words[:DOCUMENT_WORDS]) for words in read_words(source / "cran.all.1400")]
    queries = [" ".join(words) for words in read_words(source / "cran.qry")]
    relevant = read_relevant(source / "cranqrel", len(queries), len(documents))

    document_embeddings = models.embed_texts([f"passage: {text}" for text in documents], models.E5)
    query_embeddings = models.embed_texts([f"query: {text}" for text in queries], models.E5)
    similarities = query_embeddings @ document_embeddings.T
    best = np.argsort(-similarities, axis=1, kind="stable")[:, :CANDIDATES]
    pairs = [(query, documents[row]) for query, rows in zip(queries, best, strict=True) for row in rows]
    return {
        "documents": document_embeddings.astype(np.float16),
        "queries": query_embeddings.astype(np.float16),
        "relevant": relevant,
        "top10": best.astype(np.int32),
        "reranker": models.rerank(pairs).reshape(best.shape).astype(np.float32),
    }


def read_words(path: Path) -> list[list[str]]:
    """The words of each record's text. A line `.I` opens a record, and a line `.W` its text."""
    records = re.split(r"^\.I \d+", path.read_text(encoding="utf-8"), flags=re.MULTILINE)[1:]
    if not records:
        raise ValueError(f"{path} has no record: each opens with a line such as '.I 1'")
    return [record.partition("\n.W")[2].split() for record in records]


def read_relevant(path: Path, n_queries: int, n_documents: int) -> np.ndarray:
    """Rows of (query, document). The file counts both from 1, and ignores the gaps in `cran.qry`'s ids."""
    judgements = read_table(path, ["query", "document", "grade"], r"\s+", header=False)
    relevant = judgements[judgements["grade"].isin(RELEVANT_GRADES)]
    if relevant.empty:
        raise ValueError(f"{path} marks nothing as relevant: each line must be 'query document grade'")
    queries = rows_of(relevant["query"], [str(row + 1) for row in range(n_queries)], "query")
    documents = rows_of(relevant["document"], [str(row + 1) for row in range(n_documents)], "document")
    return np.column_stack([queries, documents])
