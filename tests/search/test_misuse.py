"""Input that could be misread without a sign."""

import pytest
import torch

from torchcal import CalibratedSearch, CalibrationWarning

from ..wrappers import CALIBRATION, SUPPORT

BURSTS, QUERY_BURSTS = torch.arange(60) // 2, torch.arange(300) // 2


def test_sources_must_be_named_alike_on_both_sides():
    for enrolled, asked in ((BURSTS, None), (None, QUERY_BURSTS)):
        with pytest.warns(CalibrationWarning, match="sources= to both"):
            CalibratedSearch().enroll(*SUPPORT, sources=enrolled).calibrate(*CALIBRATION, sources=asked)
    search = CalibratedSearch().enroll(*SUPPORT, sources=BURSTS)
    with pytest.raises(ValueError, match="mix integers and strings"):
        search.calibrate(*CALIBRATION, sources=[str(burst) for burst in QUERY_BURSTS.tolist()])


@pytest.mark.parametrize("mask", [torch.tensor([True, False]), [True, False], torch.tensor([True]).numpy()])
def test_a_mask_removes_nothing(mask):
    search = CalibratedSearch().enroll(*SUPPORT)
    for name in ("ids", "labels"):
        with pytest.raises(ValueError, match="booleans"):
            search.remove(**{name: mask})
    assert len(search.labels) == 60


def test_a_calibration_on_relevance_lists_is_not_judged_by_labels():
    search = (
        CalibratedSearch().enroll(*SUPPORT).calibrate(CALIBRATION[0], relevant=[[i % 60] for i in range(300)])
    )
    with pytest.raises(ValueError, match="pass relevant="):
        search.evaluate(*CALIBRATION)
