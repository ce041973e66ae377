"""The manual's code, the examples, the package and its layout."""

import json
import re
import runpy
import subprocess
import sys
import zipfile
from importlib.metadata import distribution
from pathlib import Path
from shutil import copy, copytree

import numpy as np
import pytest
from packaging.requirements import Requirement
from PIL import Image

import torchcal

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning:lightning")


def code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if code_blocks(page)], ids=lambda page: page.name)
def test_every_code_block_runs(page):
    names = {"__name__": __name__}
    for block in code_blocks(page):
        exec(compile(block, page.name, "exec"), names)
    assert len(names) > 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


@pytest.mark.parametrize("name", ["quickstart", "lightning_loop"])
def test_the_examples_calibrate(name, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    report = dict(re.findall(r"^  (\w+) +([\d.e-]+)", capsys.readouterr().out, re.MULTILINE))
    assert float(report["ece"]) < 0.02 < 0.2 < float(report["ece_before"])
    assert float(report["false_match_rate"]) < 0.08


def test_image_search_matches_patterns(tmp_path, monkeypatch):
    from transformers import BitImageProcessor, Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    Dinov2Model(config).save_pretrained("model")
    BitImageProcessor(size={"shortest_edge": 28}, crop_size=28).save_pretrained("model")
    rng = np.random.default_rng(0)
    for label, pattern in enumerate(rng.integers(200, size=(4, 28, 28))):
        for name in [f"labelled/{label}/{i}.png" for i in range(8)] + [f"queries/${label}_{{$.png"]:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((pattern + rng.integers(50, size=(28, 28))).astype(np.uint8)).save(name)
        Path("corpus").mkdir(exist_ok=True)
        for i in range(5):
            Image.fromarray((250 * (pattern + rng.integers(50, size=(28, 28)))).astype(np.uint16)).save(
                f"corpus/{label}_{i}.PNG"
            )
    monkeypatch.setattr(sys, "argv", ["image_search.py", "labelled", "queries", "corpus", "--model", "model"])
    runpy.run_path(str(ROOT / "examples" / "image_search.py"), run_name="__main__")
    matches = json.loads(Path("matches.json").read_text())
    assert len(matches) == 4 and Path("matches.png").exists()
    for query, found in matches.items():
        assert [(match["label"][0], match["confidence"] > 0.5) for match in found] == [(query[1], True)] * 3


def test_the_wheel_runs_the_readme_without_any_extra(tmp_path):
    copytree(ROOT / "torchcal", "source/torchcal")
    for name in ("pyproject.toml", "README.md"):
        copy(ROOT / name, "source")
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "./source"],
        check=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert "torchcal/py.typed" in wheel.namelist()
        wheel.extractall()
    for entry in required_files("torchcal"):
        Path(entry).symlink_to(distribution("torch").locate_file(entry))
    program = code_blocks(ROOT / "README.md")[0] + "print(torchcal.__file__)"
    output = subprocess.run(
        [sys.executable, "-S", "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert "ece_torchmetrics" in output and str(tmp_path) in output and not Path("matplotlib").exists()


def required_files(name):
    """The top-level files and folders of all that a package needs without extras."""
    entries = set()
    for requirement in map(Requirement, distribution(name).requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            entries |= {file.parts[0] for file in distribution(requirement.name).files} | required_files(
                requirement.name
            )
    return entries - {"..", "__pycache__"}


def test_public_names_have_docstrings():
    for module in (torchcal, torchcal.metrics, torchcal.functional, torchcal.plot, torchcal.lightning):
        assert all(getattr(module, name).__doc__ for name in module.__all__)
