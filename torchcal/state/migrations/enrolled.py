"""From version 1 to version 2, for search and the few-shot classifiers."""

import numpy as np
import torch

from ..._core.types import Label
from ..format import Record, Records

_OUTLIER_REACH = 100  # in median radii, past which version 1 left an item out of its class's mean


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
    if wrapper.type == "CalibratedClassifier":
        catalogue = records["gallery.catalogue."].values
        records["enrolment."].values["n_known"] = catalogue["n_enrolled"]
        _mark_temperature_queries(records["enrolment."], catalogue["classes"] or [])


def _mark_temperature_queries(enrolment: Record, classes: list[Label]) -> None:
    """Version 1 fitted the temperature on a seeded quarter of the queries of enrolled classes."""
    device, enrolled = enrolment.tensors["embeddings"].device, set(classes)
    is_enrolled = np.array([label in enrolled for label in enrolment.values["labels"] or ()], dtype=bool)
    aside = np.zeros_like(is_enrolled)
    for rows in (is_enrolled.nonzero()[0], (~is_enrolled).nonzero()[0]):  # strangers alike, for `identify`
        aside[rows[np.random.default_rng(0).permutation(len(rows))[: round(len(rows) / 4)]]] = True
    masks = {"distinct": np.ones_like(aside), "aside": aside, "held_out": ~aside}
    enrolment.tensors |= {name: torch.from_numpy(mask).to(device) for name, mask in masks.items()}


def _migrate_gallery(records: Records) -> None:
    gallery = records["gallery."]
    features = gallery.tensors["base"] = gallery.tensors.pop("features")
    gallery.tensors["base_embeddings"] = gallery.tensors.pop("embeddings")
    gallery.values["reach_in_medians"] = _OUTLIER_REACH
    records["gallery.catalogue."] = Record(
        "Catalogue",
        values={"classes": gallery.values.pop("classes"), "n_enrolled": len(features)},
        tensors={
            "codes": gallery.tensors.pop("codes"),
            "serials": torch.arange(len(features), device=features.device),
        },
    )
