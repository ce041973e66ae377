import math

import pytest
import torch

from torchcal._core.sorting import argsort


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("n", [100, 40_000])
def test_argsort_orders_signs_infinities_and_nan_as_torch_does(n, dtype):
    values = torch.randn(n, dtype=dtype)
    values[:6] = torch.tensor([-math.nan, math.nan, math.inf, -math.inf, 0.0, -0.0])
    torch.testing.assert_close(values[argsort(values)], values.sort().values, atol=0, rtol=0, equal_nan=True)
