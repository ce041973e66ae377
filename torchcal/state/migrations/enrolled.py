"""From version 1 to version 2, for search and the few-shot classifiers."""

import torch

from ..format import Record, Records


def migrate_enrolled(records: Records) -> None:
    wrapper = records[""]
    if "gallery." in records:
        _migrate_gallery(records)
    if "queries" in wrapper.tensors:
        records["enrolment."] = Record(
            "Enrolment",
            values={"labels": wrapper.values.pop("query_labels") or None},
            tensors={"embeddings": wrapper.tensors.pop("queries")},
        )


def _migrate_gallery(records: Records) -> None:
    gallery = records["gallery."]
    features = gallery.tensors["base"] = gallery.tensors.pop("features")
    gallery.tensors["base_embeddings"] = gallery.tensors.pop("embeddings")
    records["gallery.catalogue."] = Record(
        "Catalogue",
        values={"classes": gallery.values.pop("classes"), "n_enrolled": len(features)},
        tensors={
            "codes": gallery.tensors.pop("codes"),
            "serials": torch.arange(len(features), device=features.device),
        },
    )
