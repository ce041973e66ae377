"""Where the work runs, and modules that are moved, emptied or sharded."""

import io

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_model_state_dict

import torchcal
from torchcal import metrics
from torchcal._core.chunks import free_bytes
from torchcal._core.conversion import as_probabilities
from torchcal._core.precision import inner_products
from torchcal.tiles import fused
from torchcal.tiles.grids import FloatGrid

from .conftest import needs_cuda
from .helpers import blobs
from .wrappers import CALIBRATION, KINDS, SUPPORT, TEST, assert_close, fresh, make_encoder, predict, prepare

every_kind = pytest.mark.parametrize("kind", KINDS)


def on(device, data):
    return tuple(tensor.to(device) for tensor in data)


@needs_cuda
@every_kind
def test_cuda_embeddings_are_followed_unless_a_device_was_chosen(kind):
    expected, data = predict(prepare(fresh(kind))), (on("cuda", SUPPORT), on("cuda", CALIBRATION))
    for model, device in (
        (prepare(fresh(kind).float(), *data), "cuda"),
        (prepare(fresh(kind)), "cuda"),
        (prepare(fresh(kind).to("cpu"), *data), "cpu"),
    ):
        result = predict(model, TEST[0].cuda())
        assert {model.device.type, *(field.device.type for field in result)} == {device}
        assert_close(result, expected, atol=1e-3)


@every_kind
def test_reports_are_the_same_on_any_device(kind, device):
    report = prepare(fresh(kind, make_encoder()).to(device)).evaluate(*on(device, TEST))
    assert dict(report) == pytest.approx(
        dict(prepare(fresh(kind, make_encoder())).evaluate(*TEST)), abs=5e-3, nan_ok=True
    )
    assert report.plot().axes


@every_kind
def test_a_pickle_follows_map_location(kind, device, real_memory):
    model, file = prepare(fresh(kind, make_encoder()).to(device)), io.BytesIO()
    torch.save(model, file)
    for location, expected in (("cpu", "cpu"), (None, device.type)):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=location, weights_only=False)
        assert loaded.device.type == expected
        assert_close(predict(loaded), predict(model))


@every_kind
@pytest.mark.parametrize("how", ["to_empty", "assign"])
@pytest.mark.parametrize("made", ["built on meta", "moved to meta"])
def test_a_module_without_memory_takes_a_state(kind, how, made, device):
    model = prepare(fresh(kind, make_encoder()).to(device))
    with torch.device("meta" if made == "built on meta" else "cpu"):
        empty = fresh(kind, make_encoder())
    if made == "moved to meta":
        empty = prepare(empty).to("meta")
    if how == "to_empty":
        empty.to_empty(device=device)
    empty.load_state_dict(model.state_dict(), assign=how == "assign")
    assert empty.device == model.device
    assert_close(predict(empty), predict(model))


def test_a_distributed_checkpoint_says_to_take_only_the_encoder():
    model = prepare(fresh("pairs", make_encoder()))
    with pytest.raises(TypeError, match="only the encoder"):
        get_model_state_dict(model)
    assert get_model_state_dict(model.encoder).keys() == model.encoder.state_dict().keys()


def test_data_parallel_says_to_wrap_only_the_encoder():
    with pytest.raises(TypeError, match="only the encoder"):
        fresh("pairs")._replicate_for_data_parallel()


@pytest.mark.parametrize("setting", ["high", "medium"])
def test_large_products_keep_float32_whatever_the_setting(setting, device):
    left, right = torch.randn(2, 600, 130, device=device)
    torch.set_float32_matmul_precision(setting)
    try:
        products = inner_products(left, right)
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(products.double(), left.double() @ right.double().T, atol=1e-4, rtol=0)


@needs_cuda
def test_cuda_memory_in_torchs_cache_counts_as_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (5, 100))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 90)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 10)
    assert free_bytes(torch.device("cuda")) == 85


@needs_cuda
@pytest.mark.parametrize("shape", [(1, 1, 3), (100, 333, 130), (700, 64, 17)])
def test_the_cuda_kernel_counts_what_torch_counts(shape):
    pytest.importorskip("triton")
    # Small whole numbers multiply exactly, so the counts must be equal.
    left, right = (torch.randint(-3, 9, (n, shape[2]), device="cuda").float() for n in shape[:2])
    grid = FloatGrid(20, 900, 500, left.device)
    starts = torch.arange(len(left), device="cuda").int() // 3 - 5
    stops, columns = starts + 150, torch.arange(len(right), device="cuda")
    is_counted = (columns >= starts[:, None]) & (columns < stops[:, None])
    expected = grid.bins(left @ right.T)[is_counted].bincount(minlength=len(grid))
    assert fused.count_products(left, right, starts, stops, grid).equal(expected)


@needs_cuda
@pytest.mark.parametrize("max_pairs", [None, 2**22])
def test_the_cuda_kernel_gives_the_cpus_thresholds(max_pairs, monkeypatch):
    pytest.importorskip("triton")
    calls, count = [], fused.count_products
    monkeypatch.setattr(fused, "count_products", lambda *args: calls.append(1) or count(*args))
    monkeypatch.setattr(fused, "_FEWEST_ITEMS", 0)
    x, labels = blobs(20_000, 500, dimension=32)
    on_cpu, on_gpu = (
        torchcal.CalibratedSiamese(max_pairs=max_pairs).to(device).calibrate(x, labels)
        for device in ("cpu", "cuda")
    )
    assert len(calls) > 1 and on_gpu.head.table.totals.tolist() == on_cpu.head.table.totals.tolist()
    assert on_gpu.threshold(false_match_rate=1e-3) == pytest.approx(
        on_cpu.threshold(false_match_rate=1e-3), rel=1e-4
    )


@needs_cuda
def test_metrics_leave_a_device_without_float64_as_cuda_pretends_to_be(monkeypatch):
    monkeypatch.setattr("torchcal._core.precision._WITHOUT_FLOAT64", {"cuda"})
    probabilities, targets = torch.tensor([0.25, 0.5]).cuda(), torch.tensor([0, 1]).cuda()
    assert as_probabilities(probabilities).is_cpu
    assert metrics.brier_score(probabilities, targets) == 0.15625
