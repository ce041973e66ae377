import sys

import numpy as np
import pandas
import pytest
import torch

from torchcal import CalibratedSiamese, CalibrationWarning, ConformalHead
from torchcal.data.labels import as_labels, number_labels

from ..helpers import assert_same_state, blobs
from ..wrappers import CALIBRATION, SUPPORT, fresh

X, LABELS = blobs(500)


@pytest.mark.parametrize(
    "labels",
    [
        [-1] * 100 + LABELS[100:].tolist(),
        [None] * 100 + LABELS[100:].tolist(),
        LABELS.float().index_fill(0, torch.arange(100), torch.nan),
        ["", " ", None, np.nan] * 25 + [str(label) for label in LABELS[100:].tolist()],
        pandas.Series([None] * 100 + LABELS[100:].tolist(), dtype="Int64"),
        pandas.Series([None] * 100 + [str(label) for label in LABELS[100:].tolist()], dtype="string"),
    ],
)
def test_missing_labels_form_no_class(labels):
    with pytest.warns(CalibrationWarning, match="100 of 500") as caught:
        model = CalibratedSiamese(new_classes=False).calibrate(X, labels)
    assert len(caught) == 1
    assert_same_state(
        model, CalibratedSiamese(new_classes=False).calibrate(X[100:], LABELS[100:]).state_dict()
    )


@pytest.mark.parametrize(
    ("labels", "classes"), [([-1, 1], [-1, 1]), ([-2, -1, 0], [-2, -1, 0]), ([-1, 1, 2], [1, 2]), ([-1], [])]
)
def test_minus_one_is_missing_only_beside_labels_from_zero_up(labels, classes):
    assert number_labels(as_labels(labels), X.device)[0] == classes


def test_minus_one_is_a_group_like_any_other():
    assert ConformalHead(0.5).calibrate(torch.rand(9), [-1, 0, 1] * 3).groups == [-1, 0, 1]


@pytest.mark.parametrize("kind", ["search", "classes"])
def test_a_misspelt_query_label_is_no_stranger(kind):
    model = fresh(kind).enroll(SUPPORT[0], [f"class {label}" for label in SUPPORT[1]])
    with pytest.raises(ValueError, match=r"'Class 0 '.*'class 0'"):
        model.calibrate(CALIBRATION[0], [f"Class {label} " for label in CALIBRATION[1]])


def test_one_long_label_takes_only_its_own_room():
    labels = as_labels(["a" * 1000] + ["b"] * 99_999)
    assert sys.getsizeof(labels) < 1e6
