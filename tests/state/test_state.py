import copy
import io
import pickle

import pytest
import safetensors.torch
import torch

import torchcal
from torchcal.state.format import FORMAT_VERSION

from ..helpers import assert_same_state, snapshot, tolerates_little_data
from ..saved_states import CASES, outputs_of
from ..wrappers import CALIBRATION, KINDS, SUPPORT, TEST, assert_close, fresh, make_encoder, predict, prepare

pytestmark = tolerates_little_data
every_kind = pytest.mark.parametrize("kind", KINDS)


def through_torch_save(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


@pytest.mark.parametrize("name", CASES)
def test_every_module_round_trips(name):
    make, calibrate = CASES[name]
    model = calibrate(make())
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), make(), make()]
    copies[2].load_state_dict(through_torch_save(model.state_dict()))
    with torch.inference_mode():
        copies[3].load_state_dict(through_safetensors(model.state_dict()))
    for other in copies:
        assert_same_state(other, model.state_dict())
        assert_close(outputs_of(other), outputs_of(model), atol=0)
    model.load_state_dict(through_safetensors(make().state_dict()))
    assert_same_state(model, make().state_dict())


@pytest.mark.parametrize("name", [name for name in CASES if "encoder" not in name])
def test_casts_and_moves_keep_the_calibration(name, device):
    make, calibrate = CASES[name]
    model = calibrate(make())
    before, expected = snapshot(model), outputs_of(model)
    assert_close(outputs_of(model.half().to(device, torch.bfloat16)), expected)
    assert_same_state(model.double().cpu(), before)


@every_kind
def test_every_tensor_moves(kind):
    model = prepare(fresh(kind)).to("meta")
    assert model.device.type == "meta" and all(value.is_meta for value in model.state_dict().values())


@every_kind
def test_without_its_encoder_the_state_takes_stored_embeddings(kind):
    model, bare = prepare(fresh(kind, make_encoder())), fresh(kind)
    bare.load_state_dict({k: v for k, v in model.state_dict().items() if not k.startswith("encoder.")})
    assert_close(predict(bare, model.encoder.eval()(TEST[0])), predict(model))


@every_kind
@pytest.mark.parametrize("nested", [False, True])
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(kind, nested):
    model = prepare(fresh(kind, make_encoder()))
    before, state = snapshot(model), prepare(fresh(kind, make_encoder(1))).state_dict()
    faults = [
        (state | {"format_version": torch.tensor(FORMAT_VERSION + 1)}, "newer"),
        (fresh(kind, make_encoder(1), score="cosine").state_dict(), "score='cosine'"),
        (fresh(kind, make_encoder(1), alpha=0.33).state_dict(), "alpha=0.33"),
        (dict([*state.items()][:-1]), "missing keys"),
    ]
    if not nested:
        faults.append((state | {"encoder.3.bias": torch.zeros(2)}, "size mismatch"))
        faults.append(({k: v for k, v in state.items() if k != "encoder.3.bias"}, "missing keys"))
    for fault, cause in faults:
        with pytest.raises(RuntimeError, match=cause):
            if nested:
                torch.nn.Sequential(model).load_state_dict(
                    {f"0.{k}": v for k, v in fault.items()}, strict=False
                )
            else:
                model.load_state_dict(fault)
        assert_same_state(model, before)


@pytest.mark.filterwarnings("error::torchcal.CalibrationWarning")
@pytest.mark.parametrize("cast", [torch.float16, torch.bfloat16, torch.float64])
def test_training_makes_a_calibration_stale_and_a_cast_does_not(cast):
    model = prepare(fresh("pairs", make_encoder())).to(cast)
    assert not model.stale
    model.encoder[0].weight.data += 0.1
    with pytest.warns(torchcal.CalibrationWarning, match="stale"):
        fresh("pairs", make_encoder()).load_state_dict(model.state_dict())
    assert model.stale and not prepare(model).stale


@pytest.mark.parametrize("kind", ["search", "classes"])
def test_a_gallery_is_never_mixed_with_queries_of_other_weights(kind):
    model = prepare(fresh(kind, make_encoder()))
    loaded = pickle.loads(pickle.dumps(model))
    for wrapper in (model, loaded):
        wrapper.encoder.load_state_dict(make_encoder(1).state_dict())
    expected = predict(prepare(fresh(kind, make_encoder(1))))
    assert_close(predict(model.calibrate(*CALIBRATION)), expected)
    with pytest.raises(RuntimeError, match="call enroll again"):
        loaded.calibrate(*CALIBRATION)
    assert_close(predict(loaded.enroll(*SUPPORT).calibrate(*CALIBRATION)), expected)


@every_kind
@pytest.mark.filterwarnings("error::torchcal.CalibrationWarning")
def test_evaluating_a_stale_calibration_warns(kind):
    model = prepare(fresh(kind, make_encoder()))
    model.encoder[0].weight.data += 0.1
    with pytest.warns(torchcal.CalibrationWarning, match="stale"):
        model.evaluate(*TEST)


def test_an_overwritten_buffer_is_not_embedded_again():
    buffer = SUPPORT[0].clone()
    model = fresh("classes", make_encoder()).enroll(buffer, SUPPORT[1])
    buffer.normal_()
    model.encoder[0].weight.data += 0.1
    with pytest.raises(RuntimeError, match="overwritten"):
        model.calibrate(*CALIBRATION)
