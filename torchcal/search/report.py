"""The report on search."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.grouping import sum_by
from ..gallery.gallery import Gallery
from ..metrics.panels import distributions
from ..metrics.report import Report, calibration_figures, min_max_reliability
from .confidence import Retrieved


class SetSummary(NamedTuple):
    coverage: float
    set_size: float
    enrolled: Tensor  # [B]: the queries that it speaks of
    guarantee: str


def summarise_sets(
    sets: list[Tensor], codes: Tensor, gallery: Gallery, cover: str, alpha: float
) -> SetSummary:
    """Judge the match sets of those queries whose class, in `[B]` `codes`, is enrolled."""
    classes = codes[codes >= 0]
    sizes = classes.new_tensor([len(rows) for rows in sets])
    owners = torch.repeat_interleave(sizes)
    hits = sum_by(owners, (gallery.codes[torch.cat(sets)] == classes[owners]).double(), len(sets))
    covered = (hits > 0).double() if cover == "any" else hits / gallery.sizes[classes]
    share = f"{1 - alpha:g} of"
    promise = (
        f"a true match for at least {share} queries" if cover == "any" else f"at least {share} true matches"
    )
    guarantee = (
        f"Guarantee: match sets hold {promise}, on average over calibration sets, if a query's class is "
        "enrolled and it is exchangeable with the calibration queries."
    )
    return SetSummary(float(covered.mean()), float(sizes.double().mean()), codes >= 0, guarantee)


def search_report(parts: list[Retrieved], logits: Tensor, sets: SetSummary | None) -> Report:
    """Summarise `[B, k]` logits. `sets` is None for an unlabelled gallery."""
    k = logits.shape[1]
    columns = zip(*((part.neighbours.scores, part.match, part.known) for part in parts), strict=True)
    scores, match, known = (torch.cat(column)[:, :k] for column in columns)
    before = min_max_reliability(scores[known].double(), match[known], None)
    figures, curves = calibration_figures(logits[known], match[known], None, before)
    figures["recall_at_1"] = float(match[known[:, 0] if sets is None else sets.enrolled, 0].double().mean())
    if sets is None:
        note = (
            "The gallery has no labels, so these probabilities and figures are estimates, from labelled "
            "items searched against each other. They assume that the gallery is like those items, and carry "
            "no guarantee."
        )
    else:
        figures |= {"coverage": sets.coverage, "set_size": sets.set_size}
        note = sets.guarantee
    panel = distributions(scores[known], match[known], torch.ones_like(scores[known]), {})
    return Report(f"Top {k} of {len(logits):,} queries", figures, [note], curves, [panel])
