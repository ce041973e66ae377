"""The report on pairs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.grouping import sum_by
from ..metrics.calibration import expected_calibration_error, reliability
from ..metrics.intervals import identity_interval, wilson_interval
from ..metrics.panels import Bars, Distributions, distributions
from ..metrics.report import Report, calibration_figures, min_max_reliability
from ..metrics.scoring import balance, cllr, equal_error_rate
from ..tiles.tally import Tally, Weighted

RATES = ("false_match_rate", "miss_rate")


class PairSetting(NamedTuple):
    """What the report needs to know of the wrapper."""

    rates: tuple[float, float]
    thresholds: Tensor  # [K, 2]
    n_clusters: int
    prior: float
    new_classes: bool
    scores_are_logits: bool


def tally_listed_pairs(score: Tensor, logit: Tensor, sets: Tensor, same: Tensor, n_sides: int) -> Tally:
    """Each pair is a row of its own, once for each side that decides."""
    weights = torch.ones_like(score, dtype=torch.float64)
    totals = torch.stack([~same, same]).double()
    errors = (totals * ~sets.T).repeat(1, n_sides) / n_sides
    by_score, by_logit = (Weighted(values.double(), same, weights) for values in (score, logit))
    return Tally(
        by_score, by_logit, float(sets.all(1).sum()), errors, totals.repeat(1, n_sides) / n_sides, errors
    )


def pair_report(tally: Tally, identities: Tensor | None, clusters: Tensor, setting: PairSetting) -> Report:
    """Summarise a tally, whose rows have these `[N]` identities (None for listed pairs) and clusters."""
    total = float(tally.totals.sum())
    n_pairs = round(total) if identities is None else math.comb(len(identities), 2)
    scores, logits = (part._replace(weights=part.weights * (n_pairs / total)) for part in tally[:2])
    if setting.scores_are_logits:
        before = reliability((-scores.values).sigmoid(), scores.same, weights=scores.weights)
    else:
        before = min_max_reliability(*scores)
    weights = None if identities is None else logits.weights
    figures, curves = calibration_figures(logits.values, logits.same, weights, before)

    evidence = logits.values - math.log(setting.prior / (1 - setting.prior))
    balanced = balance(logits.same, logits.weights)
    figures["balanced_ece"] = expected_calibration_error(evidence.sigmoid(), logits.same, weights=balanced)
    figures["cllr"] = cllr(evidence, logits.same, weights=balanced)
    figures["eer"] = equal_error_rate(scores.values, scores.same, weights=scores.weights)
    figures["prior"] = float(tally.totals[1].sum()) / total
    for kind in (1, 0):
        figures |= _error_rate(tally, kind, identities)
    figures["undecided"] = tally.undecided / total

    named = {
        f"{_spoken(kind)} {setting.rates[kind]:g}": setting.thresholds[:, kind].tolist() for kind in (1, 0)
    }
    panels: list[Distributions | Bars] = [distributions(*scores, named)]
    if setting.n_clusters:
        errors, totals = (
            sum_by(clusters, part.T, setting.n_clusters) for part in (tally.errors, tally.totals)
        )
        rates = (errors / totals).T.tolist()
        for kind in (1, 0):
            figures |= {
                f"{RATES[kind]}_cluster_{k}": r for k, r in enumerate(rates[kind]) if not math.isnan(r)
            }
        series = {_spoken(kind): (rates[kind], setting.rates[kind]) for kind in (1, 0)}
        panels.append(Bars("Error rates by cluster", range(setting.n_clusters), series))
    source = "listed pairs" if identities is None else f"pairs of {len(identities):,} items"
    return Report(f"{n_pairs:,} {source}", figures, _notes(setting, figures["prior"]), curves, panels)


def _spoken(kind: int) -> str:
    return RATES[kind].replace("_", " ")


def _error_rate(tally: Tally, kind: int, identities: Tensor | None) -> dict[str, float]:
    errors, totals = tally.involved[kind], tally.totals[kind]
    rate = min(1.0, float(errors.sum() / totals.sum()))
    if identities is None:
        low, high = wilson_interval(rate, float(totals.sum()))
    else:
        by_identity = sum_by(identities, torch.stack([errors, totals], 1), len(identities))
        low, high = identity_interval(by_identity[:, 0], by_identity[:, 1], identities_per_pair=2 - kind)
    return {RATES[kind]: rate, f"{RATES[kind]}_low": low, f"{RATES[kind]}_high": high}


def _notes(setting: PairSetting, test_prior: float) -> list[str]:
    where = ", in each cluster" if setting.n_clusters else ""
    units = "classes" if setting.new_classes else "items"
    notes = [
        f"Guarantee: miss rate <= {setting.rates[1]:g} and false match rate <= {setting.rates[0]:g}{where}, "
        f"on average over calibration sets, if test {units} are exchangeable with the calibration {units}."
    ]
    if not 2 / 3 < test_prior / setting.prior < 3 / 2:
        notes.append(
            f"The probabilities expect a share of {setting.prior:.2g} matches, and these pairs have "
            f"{test_prior:.2g}: go by balanced_ece and cllr, or set prior."
        )
    return notes
