"""The report that every wrapper's `evaluate` returns."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from .._core.grouping import running_sum
from ..calibration.losses import probabilities_of
from .calibration import Reliability, reliability, top_label
from .crosscheck import cross_check
from .panels import Panel
from .scoring import brier_score, logit_nll

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_REPEATED_ROWS = 2**18  # for torchmetrics, which takes no weights
_NOTE_WIDTH = 78


class Report(Mapping[str, float]):
    """Named figures of a test set. It prints as a table, with what the guarantee assumes under it."""

    def __init__(
        self,
        title: str,
        figures: dict[str, float],
        notes: Sequence[str],
        curves: dict[str, Reliability],
        panels: Sequence[Panel] = (),
    ) -> None:
        self.title, self.notes, self.curves, self.panels = title, notes, curves, panels
        self._figures = figures

    def __getitem__(self, name: str) -> float:
        return self._figures[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._figures)

    def __len__(self) -> int:
        return len(self._figures)

    def __repr__(self) -> str:
        interval_ends = {name + end for name in self for end in ("_low", "_high")}
        names = [name for name in self if name not in interval_ends]
        width = max(map(len, names))
        rows = [f"  {name:<{width}}  {_number(self[name])}{self._interval(name)}" for name in names]
        return "\n".join([self.title, *rows, *(textwrap.fill(note, _NOTE_WIDTH) for note in self.notes)])

    def _interval(self, name: str) -> str:
        if f"{name}_low" not in self:
            return ""
        return f"  (95%: {_number(self[name + '_low'])} to {_number(self[name + '_high'])})"

    def plot(self) -> "Figure":
        """Reliability before and after calibration, beside the scores or rates behind the decisions."""
        from .drawing import report_figure

        return report_figure(self.curves, self.panels)


def _number(value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.1e}" if 0 < abs(value) < 1e-3 else f"{value:.4f}"


def calibration_figures(
    logits: Tensor, targets: Tensor, weights: Tensor | None, before: Reliability
) -> tuple[dict[str, float], dict[str, Reliability]]:
    """The figures and curves that every report has, from `[N]` or `[N, C]` calibrated logits."""
    probabilities = probabilities_of(logits.double() if logits.ndim == 1 else logits)
    confidence, correct = top_label(probabilities, targets)
    rows = slice(None) if weights is None else _unweighted_sample(weights)
    ours, theirs, _ = cross_check(confidence[rows], correct[rows])
    figures = {
        "ece_before": before.error(),
        "ece": ours,
        "ece_torchmetrics": theirs,
        "nll": logit_nll(logits, targets, weights),
        "brier": brier_score(probabilities, targets, weights=weights),
    }
    curves = {"before": before, "after": reliability(confidence, correct, weights=weights)}
    return figures, {name: Reliability(*(sums.cpu() for sums in curve)) for name, curve in curves.items()}


def _unweighted_sample(weights: Tensor) -> Tensor:
    """Rows repeated by their weights, since torchmetrics takes none.

    Where that is too many, a seeded systematic sample, which keeps each bin's share to within one row.
    """
    mass = running_sum(weights)
    if mass[-1] > _MAX_REPEATED_ROWS or not weights.equal(weights.round()):
        mass = mass * (_MAX_REPEATED_ROWS / mass[-1]) + np.random.default_rng(0).random()
    return torch.repeat_interleave(mass.long().diff(prepend=mass.new_zeros(1, dtype=torch.long)))


def min_max_reliability(scores: Tensor, same: Tensor, weights: Tensor | None) -> Reliability:
    """What users do without calibration: `1 − score`, scaled to [0, 1]."""
    low, high = scores.nan_to_num(posinf=float(scores.median()), neginf=float(scores.median())).aminmax()
    guesses = ((high - scores) / (high - low)).nan_to_num(0.5).clamp(0, 1)
    return reliability(guesses, same, weights=weights)
