"""Embed a batch of listed pairs."""

from torch import Tensor

from .._core.conversion import as_flags
from ..data.batches import Batch
from ..data.embedder import Embedder
from ..data.inputs import as_input
from ..data.samples import JudgedPairs, Pairs
from .evidence import reuse_hashes


def read_listed_pairs(embedder: Embedder, batch: Batch, n_before: int, judged: bool) -> Pairs | JudgedPairs:
    x1, x2 = as_input(batch.parts[0]), as_input(batch.parts[1])
    call = Embedder.pair_outputs if judged else Embedder.pair_embeddings
    outputs = call(embedder, x1, x2)
    first = outputs if isinstance(outputs, Tensor) else outputs[0]
    same = as_flags(batch.parts[2], "same", len(first), first.device)
    hashes = reuse_hashes(x1, x2, len(first), n_before)
    if not n_before:
        embedder.keep_probe(call, x1, x2)
    if isinstance(outputs, Tensor):
        return JudgedPairs(outputs.detach(), same, hashes)
    return Pairs(outputs[0].detach(), outputs[1].detach(), same, hashes)
