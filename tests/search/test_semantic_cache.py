import runpy
from pathlib import Path

import torch

from ..helpers import blobs, tolerates_little_data

EXAMPLE = Path(__file__).parents[2] / "examples" / "semantic_cache.py"


@tolerates_little_data
def test_the_cache_keeps_its_precision_while_it_grows_and_evicts():
    x, labels = blobs(500, 8, dimension=16, noise=1.0)
    rows = [(f"question {row}", f"answer {label}") for row, label in enumerate(labels.tolist())]

    def encoder(questions):
        return torch.stack([x[int(question.split()[1])] for question in questions])

    hit_rate, precision = runpy.run_path(str(EXAMPLE))["simulate"](encoder, rows, precision=0.85, capacity=40)
    assert 0.4 < hit_rate < 0.98 and precision > 0.85
