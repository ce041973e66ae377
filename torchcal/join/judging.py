"""The judge's answers, and how they are taken."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._core.conversion import as_flags
from .._core.types import Numbers, ProcessGroup
from ..data.ranks import add_up, place_of

UNKNOWN, DIFFERENT, SAME = -1, 0, 1

Judge = Callable[[Tensor, Tensor], Numbers]
"""From two `[B]` tensors of positions to `[B]` booleans: whether each two items are the same."""

_CPU = torch.device("cpu")


def as_answers(same: Numbers, name: str, length: int) -> Tensor:
    return as_flags(same, name, length, _CPU).to(torch.int8)


def consult(judge: Judge, positions: Tensor, group: ProcessGroup | None) -> tuple[Tensor, Exception | None]:
    """`[B]` answers for `[B, 2]` positions, and the error to raise once they are safely kept.

    Ranks take a share each, so that no pair is judged twice. If one fails, the others' answers count.
    """
    rank, n_ranks = place_of(group)
    # Positions on the CPU can index anything: a list, an array, or a tensor on any device.
    first, second = positions[rank::n_ranks].cpu().T.contiguous()
    answers = torch.full((len(positions),), UNKNOWN, dtype=torch.int8, device=_CPU)
    failure = None
    try:
        if len(first):
            answers[rank::n_ranks] = as_answers(judge(first, second), "the judge's answers", len(first))
    except Exception as error:
        failure = error
    answers = add_up(answers - UNKNOWN, group) + UNKNOWN
    if failure is None and (answers == UNKNOWN).any():
        failure = RuntimeError("the judge failed on another rank. The answers so far are kept")
    return answers, failure
