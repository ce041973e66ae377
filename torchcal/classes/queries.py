"""The queries that a classifier can be asked about."""

from ..data.labels import NO_CLASS
from ..data.samples import Items, labels_of
from ..gallery.catalogue import FINGERPRINTS
from ..gallery.enrolment import Enrolment, refuse_columns
from ..gallery.queries import Queries

MAX_ENTRIES = 2**30


def queries_to_evaluate(items: Items, enrolment: Enrolment) -> Queries:
    queries = enrolment.test_queries(refuse_columns(items, "a classifier"))
    if not (queries.codes != NO_CLASS).any():
        raise ValueError("no test query's class is enrolled: check that the labels agree")
    return queries


def support_items(items: Items) -> Items:
    labels_of(items)
    return refuse_columns(items, "a classifier", allowed=("ids", FINGERPRINTS))


def check_entries(n_queries: int, n_classes: int) -> None:
    if n_queries * n_classes > MAX_ENTRIES:
        raise ValueError(
            f"{n_queries:,} queries by {n_classes:,} classes is over the limit of "
            f"{MAX_ENTRIES:,} entries a call: pass smaller batches"
        )
