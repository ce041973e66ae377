"""Confidence intervals for error rates over pairs that share identities."""

import math

from torch import Tensor

_Z = 1.959963984540054  # two-sided 95%
_ROUNDING = 1e-12  # of a float64 share


def wilson_interval(rate: float, n: float) -> tuple[float, float]:
    """The 95% Wilson interval of a rate seen in `n` independent trials."""
    centre = rate + _Z**2 / (2 * n)
    half = _Z * math.sqrt(rate * (1 - rate) / n + (_Z / (2 * n)) ** 2)
    low, high = ((centre + sign * half) / (1 + _Z**2 / n) for sign in (-1, 1))
    return max(0.0, min(low, rate)), min(1.0, max(high, rate))


def identity_interval(errors: Tensor, totals: Tensor, identities_per_pair: int) -> tuple[float, float]:
    """A Wilson interval whose sample size comes from the variance between identities.

    Args:
        errors: `[C]`, the weight of the wrong pairs that each identity takes part in.
        totals: `[C]`, the weight of all the pairs that it takes part in.
        identities_per_pair: 1 for matching pairs, 2 for non-matching ones.

    Reference:
        Fogliato, Patil and Perona, "Confidence intervals for error rates in 1:1 matching tasks".
    """
    errors, totals = errors[totals > 0], totals[totals > 0]
    total = float(totals.sum())
    rate = min(1.0, float(errors.sum()) / total)
    # With no variance to go by, count only the pairs that share no identity.
    independent = max(1, len(totals) // identities_per_pair)
    # The jackknife over identities: the rate with each one's pairs left out.
    rest = total - identities_per_pair * totals
    if rate in (0.0, 1.0) or (rest <= _ROUNDING * total).any():
        return wilson_interval(rate, independent)
    shifts = identities_per_pair * (errors - rate * totals) / rest
    variance = float(shifts.square().sum()) * (1 - 1 / len(totals))
    if variance < _ROUNDING**2:
        return wilson_interval(rate, independent)
    return wilson_interval(rate, rate * (1 - rate) / variance * (_Z / _student_quantile(shifts)) ** 2)


def _student_quantile(shifts: Tensor) -> float:
    """`_Z`, raised for a variance that is itself uncertain, as where a few identities make most errors.

    The degrees of freedom are Satterthwaite's, and the quantile is Fisher's series in their inverse.
    """
    shares = shifts.square() / shifts.square().sum()
    unevenness = float(shares.square().sum()) - 1 / len(shifts)
    inverse_freedom = max(unevenness / 2, 1 / (len(shifts) - 1))
    first, second = (_Z**3 + _Z) / 4, (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96
    return _Z + first * inverse_freedom + second * inverse_freedom**2
