"""The queries that a classifier can be asked about."""

from torch import Tensor

from ..data.labels import NO_CLASS
from ..data.samples import Items
from ..gallery.enrolment import Enrolment

MAX_ENTRIES = 2**30


def enrolled_queries(queries: Items, enrolment: Enrolment) -> tuple[Tensor, Tensor, int]:
    """The embeddings and columns of the queries whose class is enrolled, and how many were not."""
    codes = enrolment.codes_of(queries)
    is_enrolled = codes != NO_CLASS
    embeddings = enrolment.embedder.check_dimension(queries.embeddings)
    return embeddings[is_enrolled], codes[is_enrolled], int((~is_enrolled).sum())


def queries_to_evaluate(queries: Items, enrolment: Enrolment) -> tuple[Tensor, Tensor, int]:
    embeddings, codes, n_left_out = enrolled_queries(queries, enrolment)
    if not len(codes):
        raise ValueError("no test query's class is enrolled: check that the labels agree")
    check_entries(len(codes), len(enrolment.gallery.sizes))
    return embeddings, codes, n_left_out


def check_entries(n_queries: int, n_classes: int) -> None:
    if n_queries * n_classes > MAX_ENTRIES:
        raise ValueError(
            f"{n_queries:,} queries by {n_classes:,} classes is over the limit of "
            f"{MAX_ENTRIES:,} entries a call: pass smaller batches"
        )
