"""From version 1 to version 2, for search and the few-shot classifiers."""

from ..format import Record, Records


def migrate_enrolled(records: Records) -> None:
    wrapper = records[""]
    if "queries" in wrapper.tensors:
        records["enrolment."] = Record(
            "Enrolment",
            values={"query_labels": wrapper.values.pop("query_labels")},
            tensors={"queries": wrapper.tensors.pop("queries")},
        )
