"""The report on class sets."""

import math

from torch import Tensor
from torch.nn.functional import pad

from .._core.grouping import sum_by
from .._core.types import Label
from ..metrics.calibration import reliability
from ..metrics.panels import Bars
from ..metrics.report import Report, calibration_figures
from ..metrics.scoring import coverage, set_size


def class_report(
    logits: Tensor,
    logits_before: Tensor | None,
    sets: Tensor,
    codes: Tensor,
    classes: list[Label],
    alpha: float,
    promise: str,
    n_left_out: int,
) -> Report:
    """Summarise `[B, C]` logits and sets, against the `[B]` true columns.

    Without `logits_before`, nothing was calibrated: the logits are those of p-values.
    """
    raw = logits if logits_before is None else logits_before
    before = reliability(raw.softmax(1).amax(1), raw.argmax(1) == codes)
    # One column alone would be read as a binary prediction.
    columns = logits if len(classes) > 1 else pad(logits, (0, 1), value=-math.inf)
    figures, curves = calibration_figures(columns, codes, None, before)
    covered = sets.gather(1, codes[:, None])[:, 0].double()
    by_class = sum_by(codes, covered, len(classes)) / codes.bincount(minlength=len(classes))
    figures |= {
        "accuracy": float((logits.argmax(1) == codes).double().mean()),
        "coverage": coverage(sets, codes),
        "worst_class_coverage": float(by_class.nan_to_num(1.0).min()),
        "set_size": set_size(sets),
    }
    notes = [
        f"Guarantee: coverage >= {1 - alpha:g} {promise}, if a query's class is enrolled and it is "
        "exchangeable with the data that set the threshold."
    ]
    if logits_before is None:
        notes.append("The ECE, NLL and Brier score are of normalised p-values, which are not probabilities.")
    if n_left_out:
        notes.append(f"{n_left_out:,} queries are left out, since their classes are not enrolled.")
    order = by_class.argsort(stable=True).tolist()
    bars = Bars(
        "Coverage by class", [classes[c] for c in order], {"coverage": (by_class[order].tolist(), 1 - alpha)}
    )
    return Report(f"{len(codes):,} queries, {len(classes):,} classes", figures, notes, curves, [bars])
