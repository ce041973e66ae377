import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import beta

from torchcal import CalibrationWarning, ConformalHead

from ..helpers import tolerates_little_data

rows = st.lists(
    st.tuples(st.integers(-5, 5), st.sampled_from("ab"), st.integers(1, 3)), min_size=1, max_size=30
)
rates = st.floats(0.01, 0.99)


@pytest.mark.parametrize(("n", "alpha", "expected"), [(19, 0.1, 18), (149, 0.18, 123), (9, 0.1, 9)])
def test_threshold_is_the_exact_order_statistic(n, alpha, expected, device):
    assert ConformalHead(alpha).to(device).calibrate(torch.randperm(n) + 1.0).threshold() == expected


def test_counts_beyond_float32():
    scores = torch.arange(1, 2**24 + 2, dtype=torch.float64)
    assert ConformalHead(0.5).calibrate(scores).threshold() == 8_388_609


def test_too_few_scores_keep_everything_and_say_how_many_are_needed():
    with pytest.warns(CalibrationWarning, match="at least 9 are needed"):
        head = ConformalHead(0.1).calibrate([1, 2, 3, 4, 5])
        assert head.threshold() == math.inf
    assert head([1e30, math.inf]).all()


@tolerates_little_data
@given(rows, rates, st.floats(0.1, 5))
def test_the_rule_equals_its_definition(rows, alpha, reserve):
    scores, groups, weights = zip(*rows, strict=True)
    head = ConformalHead(alpha).calibrate(scores, groups, weights, reserve)
    queries = torch.arange(-6, 6.5, 0.5).expand(3, -1)
    p_values = head.p_values(queries, ["a", "b", "unseen"])
    for row, group in enumerate(["a", "b", "unseen"]):
        own = [(score, weight) for score, name, weight in rows if name == group]
        total = sum(weight for _, weight in own)
        expected = [
            (sum(w for s, w in own if s >= query) + reserve) / (total + reserve) for query in queries[row]
        ]
        assert p_values[row].tolist() == pytest.approx(expected)
    assert head(queries, ["a", "b", "unseen"]).equal(p_values > alpha)


@tolerates_little_data
@given(rows, rates, rates)
def test_p_values_fall_and_sets_grow(rows, one, other):
    head = ConformalHead().calibrate([row[0] for row in rows])
    queries = torch.linspace(-6, 6, 49)
    p_values = head.p_values(queries)
    assert (p_values.diff() <= 0).all() and p_values[0] == 1 and p_values[-1] > 0
    assert (head(queries, alpha=min(one, other)) >= head(queries, alpha=max(one, other))).all()


@tolerates_little_data
@given(rows)
def test_doubled_weights_equal_duplicated_rows(rows):
    scores, _, weights = zip(*rows, strict=True)
    queries = torch.arange(-6, 7)
    repeated = ConformalHead().calibrate(np.repeat(scores, weights)).p_values(queries)
    assert ConformalHead().calibrate(scores, weights=weights).p_values(queries).equal(repeated)


@pytest.mark.parametrize("reserve", [[1, 3], {"b": 3, "a": 1}])
def test_a_reserve_for_each_group(reserve):
    head = ConformalHead(0.2).calibrate([*range(19)] * 2, ["b"] * 19 + ["a"] * 19, reserve=reserve)
    assert head.groups == ["a", "b"]
    assert head.threshold().tolist() == [15, 17]


@tolerates_little_data
@pytest.mark.parametrize("n", [1, 2, 30, 20_000])
@pytest.mark.parametrize("delta", [1e-6, 0.05, 0.5, 0.9])
def test_delta_gives_the_beta_quantile(n, delta):
    k = np.arange(n)
    p_values = ConformalHead(delta=delta).calibrate(k + 1).p_values(np.append(n + 1 - k, 0))
    np.testing.assert_allclose(p_values, np.append(beta.ppf(1 - delta, k + 1, n - k), 1), rtol=1e-7)


def test_delta_bounds_the_share_of_bad_calibration_sets():
    scores = torch.rand(2000, 200)
    groups = torch.arange(2000).repeat_interleave(200)
    errors = 1 - ConformalHead(0.1, delta=0.05).calibrate(scores.flatten(), groups).threshold()
    assert 0.01 < (errors > 0.1).double().mean() <= 0.05


def test_nan_is_kept():
    head = ConformalHead().calibrate(torch.rand(50))
    assert head([math.nan]).item() and head.p_values([math.nan]).item() == 1


def test_bad_input_names_its_cause():
    with pytest.raises(RuntimeError, match="call calibrate"):
        ConformalHead()([1.0])
    with pytest.raises(ValueError, match="NaN"):
        ConformalHead().calibrate([math.nan])
    with pytest.raises(ValueError, match="unweighted"):
        ConformalHead(delta=0.1).calibrate([1, 2], weights=[1, 2])
    with pytest.raises(ValueError, match="with groups"):
        ConformalHead().calibrate(torch.rand(20), [0] * 20)([0.5])
    with pytest.raises(ValueError, match="alpha"):
        ConformalHead(5)


@pytest.mark.parametrize("value", [0.1, 0.7, -0.7])
@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float64), (torch.float64, torch.float32)])
def test_a_tie_holds_across_precisions(value, dtypes):
    scores, queries = (torch.full((5000,), value, dtype=dtype) for dtype in dtypes)
    head = ConformalHead().calibrate(scores)
    assert head(queries).all() and (head.p_values(queries) == 1).all()


def test_a_call_at_a_rate_that_cannot_be_backed_warns_once():
    head = ConformalHead().calibrate(torch.arange(30.0))
    with pytest.warns(CalibrationWarning, match="at least 99") as caught:
        assert head([1e9], alpha=0.01).all() and head([1e9], alpha=0.01).all()
    assert len(caught) == 1
