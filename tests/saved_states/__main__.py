from pathlib import Path

from safetensors.torch import save_file

from torchcal.state.format import FORMAT_VERSION

from . import CASES, outputs_of

folder = Path(__file__).parent / f"v{FORMAT_VERSION}"
folder.mkdir()  # a released version's files must never be written again
for name, (make, calibrate) in CASES.items():
    model = calibrate(make())
    expected = {
        f"expected{i}": output.detach().clone().contiguous() for i, output in enumerate(outputs_of(model))
    }
    save_file(model.state_dict() | expected, folder / f"{name}.safetensors")
