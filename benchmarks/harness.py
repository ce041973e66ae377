"""Time a job beside its peers, check that they agree, and measure its memory."""

import ctypes
import gc
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import psutil
import torch
import torchmetrics  # noqa: F401  (or the first report would be timed with its import)


@dataclass
class Peer:
    """`prepare` imports the peer and returns the call to time. `agrees` compares our answer with its."""

    name: str
    prepare: Callable[[], Callable[[], Any]]
    agrees: Callable[[Any, Any], bool] | None = None


@dataclass
class Job:
    name: str
    size: str
    ours: Callable[[], Any]
    peers: list[Peer] = field(default_factory=list)


def _synchronise() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    _synchronise()
    start = time.perf_counter()
    answer = call()
    _synchronise()
    return time.perf_counter() - start, answer


def _round(call: Callable[[], Any]) -> float:
    """The median of as many calls as fill a fifth of a second, or a twentieth on a GPU, which is steadier."""
    on_gpu = torch.cuda.is_initialized()
    time.sleep(0 if on_gpu else 0.15)  # until another library's threads stop spinning
    times, end = [], time.perf_counter() + (0.05 if on_gpu else 0.2)
    while time.perf_counter() < end:
        times.append(_timed(call)[0])
    return median(times)


def _with_memory(call: Callable[[], Any], device: torch.device) -> tuple[float, Any, float]:
    """One run's seconds, answer and peak megabytes above what was held before."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return *_timed(call), (torch.cuda.max_memory_allocated() - before) / 1e6
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)  # memory that the allocator kept would hide the call's own
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.002):
            samples.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = _timed(call)
    finally:
        done.set()
        watcher.join()
    return *result, (max(*samples, process.memory_info().rss) - samples[0]) / 1e6


def _measure(calls: list[Callable[[], Any]], device: torch.device) -> list[tuple[float, Any, float]]:
    """Each call's median seconds, answer and memory. They take turns, so that noise hits all alike."""
    warm_ups = [_with_memory(call, device) for call in calls]
    firsts = [
        first if first[0] > 5 else _with_memory(call, device)
        for call, first in zip(calls, warm_ups, strict=True)
    ]
    rounds: list[list[float]] = [[] for _ in calls]
    for turn in range(7):
        for call, (seconds, _, _), times in zip(calls, firsts, rounds, strict=True):
            if seconds < 0.5 or (seconds < 5 and turn < 3):
                times.append(_round(call))
    return [(median(times or first[:1]), *first[1:]) for times, first in zip(rounds, firsts, strict=True)]


def run(job: Job, device: torch.device) -> dict[str, Any]:
    """One row: ours beside each peer that is installed."""
    peers, skipped = [], []
    for peer in job.peers:
        try:
            peers.append((peer, peer.prepare()))
        except ImportError:
            skipped.append(peer.name)
    (seconds, answer, megabytes), *theirs = _measure([job.ours, *(call for _, call in peers)], device)
    row = {"job": job.name, "size": job.size, "seconds": seconds, "MB": megabytes, "skipped": skipped}
    row["peers"] = [
        {
            "peer": peer.name,
            "seconds": time_,
            "MB": memory,
            "agrees": peer.agrees and bool(peer.agrees(answer, other)),
        }
        for (peer, _), (time_, other, memory) in zip(peers, theirs, strict=True)
    ]
    return row
