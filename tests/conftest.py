import matplotlib
import pytest
import torch
from hypothesis import settings
from matplotlib import pyplot

matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    pyplot.close("all")


@pytest.fixture
def small_tiles(monkeypatch):
    """Tiles that divide nothing evenly, so that a few items cross every kind of boundary."""
    monkeypatch.setattr("torchcal.tiles.walk._CPU_TILE", (7, 13))


@pytest.fixture
def real_memory(device):
    """For tests of addresses and storages, which a simulated device lacks."""
    if type(torch.empty(0, device=device)) is not torch.Tensor:
        pytest.skip("needs a real device")
