import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchcal

from .helpers import assert_same_state, snapshot, tolerates_little_data
from .wrappers import (
    CALIBRATION,
    KINDS,
    SUPPORT,
    TEST,
    assert_close,
    fresh,
    inputs_for,
    make_encoder,
    predict,
    prepare,
)

every_kind = pytest.mark.parametrize("kind", KINDS)


def transformed(kind, of_x=lambda x: x, of_labels=lambda labels: labels, **options):
    parts = [(of_x(x), of_labels(labels)) for x, labels in (SUPPORT, CALIBRATION)]
    return predict(prepare(fresh(kind, **options), *parts), of_x(TEST[0]))


def without_scores(result):
    return [value for name, value in result._asdict().items() if name != "score"]


def read_only(x):
    array = x.numpy()[::-1].astype(">f8")[::-1]
    array.flags.writeable = False
    return array


@every_kind
@pytest.mark.parametrize(
    "form",
    [
        torch.Tensor.numpy,
        torch.Tensor.double,
        read_only,
        lambda x: x.T.contiguous().T,
        lambda x: x.clone().requires_grad_(),
    ],
)
def test_array_forms_change_nothing(kind, form):
    assert_close(transformed(kind, form), transformed(kind))


@every_kind
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_input_is_scored_in_float32(kind, dtype):
    assert_close(
        transformed(kind, lambda x: x.to(dtype)), transformed(kind, lambda x: x.to(dtype).float()), atol=0
    )


@every_kind
@pytest.mark.parametrize("rename", [lambda y: y + 2**62, lambda y: [f"class {label}" for label in y]])
def test_label_names_change_nothing(kind, rename):
    assert_close(transformed(kind, of_labels=rename), transformed(kind), atol=1e-6)


@every_kind
@given(st.floats(-4, 4), st.floats(-1000, 1000))
def test_scale_and_translation_change_nothing(kind, exponent, shift):
    moved = transformed(kind, lambda x: (x.double() + shift) * 10**exponent)
    assert_close(without_scores(moved), without_scores(transformed(kind, torch.Tensor.double)))


@pytest.mark.parametrize("kind", ["pairs", "search", "classes", "transductive"])
def test_adding_1000_in_float32_changes_no_neighbour_and_no_decision(kind):
    results = [transformed(kind, of_x) for of_x in (lambda x: x + 1000, lambda x: x + 1000 - 1000)]
    assert_close(*results, atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "options", "tolerance"),
    [
        ("pairs", {"curve": "line"}, 1e-5),
        ("pairs", {}, 5e-4),  # a last bit can move a spline's knot by one bin
        ("search", {}, 1e-5),
        ("transductive", {}, 1e-5),
    ],
)
def test_order_and_tile_size_change_nothing(kind, options, tolerance, request):
    expected, order = transformed(kind, **options), torch.randperm(300)
    request.getfixturevalue("small_tiles")
    shuffled = prepare(fresh(kind, **options), calibration=[column[order] for column in CALIBRATION])
    assert_close(predict(shuffled), expected, tolerance)


@every_kind
def test_generators_with_a_last_batch_of_one(kind):
    def batches(x, labels):
        return (zip(x.split(len(x) - 1), labels.split(len(x) - 1), strict=True),)

    model = prepare(fresh(kind, make_encoder()), batches(*SUPPORT), batches(*CALIBRATION))
    assert_close(predict(model), predict(prepare(fresh(kind, make_encoder()))))


@every_kind
@pytest.mark.parametrize("score", ["euclidean", "cosine"])
def test_an_empty_batch_gives_empty_results(kind, score):
    model = prepare(fresh(kind, make_encoder(), score=score))
    for empty, full in zip(predict(model, TEST[0][:0]), predict(model), strict=True):
        assert (empty.shape, empty.dtype) == ((0, *full.shape[1:]), full.dtype)


@every_kind
def test_a_nan_query_is_never_confident_and_nan_data_is_refused(kind):
    model = prepare(fresh(kind))
    result = predict(model, TEST[0][:2] * math.nan)._asdict()
    assert result.get("prediction_set", torch.tensor(True)).all()
    assert result.get("probability", torch.tensor(math.nan)).isnan().all()
    with pytest.raises(ValueError, match="NaN"):
        prepare(model, *[(x * math.nan, labels) for x, labels in (SUPPORT, CALIBRATION)])


@every_kind
def test_misuse_says_what_to_do(kind):
    with pytest.raises(RuntimeError, match=r"call (calibrate|enroll)"):
        predict(fresh(kind))
    with pytest.raises(ValueError, match="dimension 8"):
        predict(prepare(fresh(kind)), TEST[0][:, :4])


@tolerates_little_data
@pytest.mark.parametrize("kind", ["search", "classes", "adaptive classes", "transductive"])
@pytest.mark.parametrize(
    "distort", [torch.zeros_like, torch.sign, lambda x: x[:, :2].round(), lambda x: 5 + 1e-7 * x]
)
def test_coverage_holds_under_ties_and_collapse(kind, distort):
    parts = [(distort(x), labels) for x, labels in (SUPPORT, CALIBRATION, TEST)]
    report = prepare(fresh(kind), *parts[:2]).evaluate(*parts[2])
    assert report["coverage"] > 0.85 and all(map(math.isfinite, report.values()))


@pytest.mark.parametrize("kind", ["clustered pairs", "search", "classes"])
def test_one_far_outlier_barely_moves_the_probabilities(kind):
    expected = transformed(kind).probability
    for row in range(12):
        x = CALIBRATION[0].clone()
        x[row] *= 1e4
        moved = predict(prepare(fresh(kind), calibration=(x, CALIBRATION[1])))
        assert (moved.probability - expected).abs().mean() < 0.02
    support = torch.cat([SUPPORT[0], 1e4 * SUPPORT[0][:1]]), torch.cat([SUPPORT[1], SUPPORT[1][:1]])
    assert (predict(prepare(fresh(kind), support)).probability - expected).abs().mean() < 0.02


@every_kind
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["encoder", "last step"])
def test_a_failure_part_way_leaves_the_state_and_the_modes(kind, error, where, monkeypatch):
    encoder = make_encoder()
    encoder[1].eval()
    model = prepare(fresh(kind, encoder))
    before, expected, modes = snapshot(model), predict(model), [m.training for m in encoder.modules()]

    def fail(*args, **options):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(
            *((encoder[3], "forward") if where == "encoder" else (type(model.staleness), "record")), fail
        )
        for method in {"enroll", "calibrate"} & {*dir(model)}:
            with pytest.raises(error):
                getattr(model, method)(*TEST)
    assert_same_state(model, before)
    assert_close(predict(model), expected, atol=0)
    assert [m.training for m in encoder.modules()] == modes == [True, True, False, True, True]


@every_kind
def test_threads_agree_with_one_thread(kind):
    model = prepare(fresh(kind, make_encoder()))
    expected = predict(model)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: predict(model), range(40)):
            assert_close(result, expected, atol=1e-6)
    assert all(module.training for module in model.encoder.modules())


@every_kind
def test_global_precision_settings_change_nothing_and_are_left_as_found(kind, device):
    expected = transformed(kind)
    torch.set_float32_matmul_precision("medium")
    torch.use_deterministic_algorithms(True, warn_only=False)
    try:
        with torch.autocast(device.type):
            result = predict(prepare(fresh(kind).to(device)))
            assert torch.is_autocast_enabled(device.type) and torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.use_deterministic_algorithms(False)
    assert_close(result, expected)
    assert all(part.device.type == device.type for part in result)


@tolerates_little_data
@every_kind
@pytest.mark.parametrize("score", ["cosine", "learned"])
def test_no_tensor_is_made_on_the_default_device(kind, score):
    def run(model):
        reference = (
            TEST[0] * torch.tensor([9.0] + [1.0] * 7, device="cpu")
            + TEST[0].flip(0) * 9 * torch.eye(8, device="cpu")[0]
        )
        return predict(prepare(model.fit(reference, TEST[1]))), dict(model.evaluate(*TEST))

    models = [fresh(kind, score=score) for _ in range(2)]
    with torch.device("meta"):
        result, report = run(models[0])
    expected, expected_report = run(models[1])
    assert_close(result, expected, atol=0)
    assert report == expected_report


@every_kind
def test_global_generators_are_left_alone(kind):
    model = fresh(kind, make_encoder())
    state = torch.get_rng_state(), np.random.get_state()[2]
    predict(prepare(model))
    model.evaluate(*TEST)
    assert torch.get_rng_state().equal(state[0]) and np.random.get_state()[2] == state[1]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "transductive"])
def test_gradients_flow_after_calibrating_under_inference_mode(kind):
    model = fresh(kind, make_encoder())
    with torch.inference_mode():
        predict(prepare(model))
    model.scaling.requires_grad_()
    predict(model).probability.square().sum().backward()
    for parameter in (model.encoder[0].weight, model.scaling.log_temperature):
        assert parameter.grad.isfinite().all() and parameter.grad.abs().sum() > 0


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "search"])
def test_sets_grow_as_alpha_falls_and_p_values_lie_in_range(kind):
    model = prepare(fresh(kind))
    inputs = inputs_for(model, TEST[0])
    sets = torch.stack([model(*inputs, alpha=alpha).prediction_set for alpha in (0.6, 0.3, 0.2, 0.15)])
    raw = model.p_values(*inputs)
    assert ((raw > 0) & (raw <= 1)).all() and sets.any(2).all()
    assert (sets[1:] >= sets[:-1])[:, (raw > 0.6).any(1)].all()


@every_kind
def test_every_report_has_the_shared_figures_and_a_plot(kind, tmp_path):
    def named(x, labels):
        return x, [f"$\\broken{{{label}$" for label in labels]

    report = prepare(fresh(kind), named(*SUPPORT), named(*CALIBRATION)).evaluate(*named(*TEST))
    assert {"ece", "ece_torchmetrics", "ece_before", "nll", "brier"} <= report.keys()
    assert all(type(value) is float for value in report.values())
    assert "ece_torchmetrics" in str(report) and "exchangeable" in str(report)
    figure = report.plot()
    figure.savefig(tmp_path / "report.png")
    assert [ax.get_title()[:5] for ax in figure.axes[:2]] == (
        ["Norma", "Cover"] if kind == "transductive" else ["Befor", "After"]
    )


def test_the_reliability_diagram_shows_each_bin():
    (ax,) = torchcal.plot.reliability_diagram([0.1, 0.1, 0.9], [0, 1, 1], n_bins=2).axes
    assert ax.lines[1].get_xydata().tolist() == [[0.1, 0.5], [0.9, 1]]
    assert [text.get_text() for text in ax.texts] == ["2", "1"]


@pytest.mark.parametrize(
    "request_",
    [
        lambda: torchcal.CalibratedSiamese(clusters=10**9),
        lambda: torchcal.TransductiveClassifier(k=10**9),
        lambda: torchcal.metrics.expected_calibration_error([0.5], [1], n_bins=10**12),
        lambda: prepare(fresh("search"))(TEST[0][:1].expand(10**7, -1), k=60),
        lambda: prepare(fresh("classes"))(TEST[0][:1].expand(10**9, -1)),
    ],
)
def test_a_request_that_cannot_fit_is_refused_with_the_limit(request_):
    with pytest.raises(ValueError, match=r"(to|limit of) [\d,]+"):
        request_()


def test_importing_loads_no_large_library_and_a_missing_extra_names_its_install():
    program = """
import sys, torchcal
assert not {"faiss", "torchmetrics", "lightning", "pytorch_lightning", "matplotlib"} & {*sys.modules}
sys.modules.update(dict.fromkeys(["matplotlib", "lightning", "pytorch_lightning"]))
for name in ("plot", "lightning"):
    try:
        getattr(torchcal, name)
    except ImportError as error:
        print(error)
import faiss.contrib.torch_utils, torch
x, labels = torch.randn(400, 4), torch.arange(400) % 5
search = torchcal.CalibratedSearch(index="IVF2,Flat").enroll(x[:99], labels[:99])
print(search.calibrate(x[99:], labels[99:])(x[7:8], k=1).index.item())
"""
    output = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert (
        'pip install ".[plot]"' in output
        and 'pip install ".[lightning]"' in output
        and output.endswith("7\n")
    )


@every_kind
def test_data_can_be_given_by_name(kind):
    model = prepare(fresh(kind).fit(TEST[0], labels=TEST[1]))
    assert dict(model.evaluate(x=TEST[0], labels=TEST[1])) == dict(model.evaluate(*TEST))
    with pytest.raises(TypeError, match="keyword argument 'y'"):
        model.evaluate(TEST[0], y=TEST[1])
