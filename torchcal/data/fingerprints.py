"""Three ways to tell that a network has changed: checksums, probes, and a glance between the two."""

import operator
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._core.chunks import CPU_BUDGET
from .._core.precision import without_autocast
from .inputs import rows_of
from .modes import placement

_ROUNDINGS = (
    (),
    (torch.float16,),
    (torch.bfloat16,),
    (torch.float16, torch.bfloat16),
    (torch.bfloat16, torch.float16),
)
_PROBE_ROWS = 4
# The share of its outputs' length by which a network may move without having changed.
_FULL_PRECISION_SLACK = 5e-3  # another device, or TF32
_HALF_PRECISION_SLACK = 0.1
_GLANCED_NUMBERS = 8  # of each weight


def weights_of(network: Any) -> dict[str, Tensor]:
    if not isinstance(network, nn.Module):
        return {}
    return {name: value for name, value in network.state_dict().items() if isinstance(value, Tensor)}


def checksums_of(weights: Iterable[Tensor]) -> list[list[int]]:
    """For each weight, its checksum as it is and as casts to half precision would leave it."""
    return [[_checksum(whole, casts) for casts in _ROUNDINGS] for whole in map(_whole, weights)]


def weights_match(weights: Collection[Tensor], checksums: list[list[int]]) -> bool:
    if any(weight.is_meta for weight in weights):
        return True
    if len(weights) != len(checksums):
        return False
    # No early end: gathering a sharded weight takes every rank.
    matches = [
        _checksum(_whole(weight), ()) in known for weight, known in zip(weights, checksums, strict=True)
    ]
    return all(matches)


def _whole(weight: Tensor) -> Tensor:
    weight = weight.full_tensor() if hasattr(weight, "full_tensor") else weight.detach()
    return weight.dequantize() if weight.is_quantized else weight.to_dense()


def _checksum(weight: Tensor, casts: tuple[torch.dtype, ...]) -> int:
    checksum = 0
    for chunk in weight.flatten().split(CPU_BUDGET):
        if chunk.is_floating_point():
            chunk = reduce(Tensor.to, (*casts, torch.float32), chunk)
        checksum = zlib.crc32(chunk.contiguous().numpy(force=True).data, checksum)
    return checksum


class Probe(NamedTuple):
    """A few inputs, and how to run an embedder on them."""

    call: Callable[..., Any]
    inputs: tuple[Any, ...]

    @classmethod
    def of(cls, call: Callable[..., Any], inputs: tuple[Any, ...]) -> "Probe":
        return cls(call, tuple(_private(rows_of(x, slice(_PROBE_ROWS))) for x in inputs))

    def run(self, embedder: Any) -> Tensor:
        # Fresh copies, since a network may work in place.
        with torch.no_grad(), without_autocast(placement(embedder.encoder)[0] or embedder._device):
            outputs = self.call(embedder, *map(_private, self.inputs))
        return (outputs if isinstance(outputs, Tensor) else torch.cat(outputs)).cpu().float().nan_to_num()


def _private(x: Any) -> Any:
    if isinstance(x, dict):
        return {name: _private(value) for name, value in x.items()}
    return x.detach().clone() if isinstance(x, Tensor) else list(x)


def outputs_match(outputs: Tensor, expected: Tensor, was_rounded: bool) -> bool:
    slack = _HALF_PRECISION_SLACK if was_rounded else _FULL_PRECISION_SLACK
    return outputs.shape == expected.shape and bool((outputs - expected).norm() <= slack * expected.norm())


def is_rounded(weights: Iterable[Tensor]) -> bool:
    """Whether any weight that tells is in half precision, or has been. Zeros and ones do not tell."""
    for weight in weights:
        if weight.dtype in (torch.float16, torch.bfloat16):
            return True
        if weight.is_floating_point() and weight.ndim > 1:
            sample = weight.flatten()[:_GLANCED_NUMBERS].float()
            fits_half = (sample.half() == sample).all() | (sample.bfloat16() == sample).all()
            if fits_half and not sample.equal(sample.round()):
                return True
    return False


def is_distributed(network: Any) -> bool:
    """Whether running it involves other ranks, so that no rank may do so by itself."""
    if not isinstance(network, nn.Module) or not (dist.is_available() and dist.is_initialized()):
        return False
    names = {cls.__name__ for module in network.modules() for cls in type(module).__mro__}
    return bool(names & {"DistributedDataParallel", "FSDPModule", "FullyShardedDataParallel"})


class Glance:
    """Tells in microseconds that some modules look as they did. If they do not, the checksums decide.

    It sees every replaced layer, weight or float setting, every in-place step that autograd counts, and
    on a CPU a few numbers of each weight, since steps through `.data` are not counted.
    """

    def __init__(self, networks: Iterable[Any]) -> None:
        modules = [
            module for network in networks if isinstance(network, nn.Module) for module in network.modules()
        ]
        # A scripted module keeps no plain dicts, and its weights cannot be replaced.
        scripted = [w for m in modules if isinstance(m, torch.jit.ScriptModule) for w in m.parameters()]
        modules = [module for module in modules if not isinstance(module, torch.jit.ScriptModule)]
        registries = [vars(m)[name] for m in modules for name in ("_parameters", "_buffers", "_modules")]
        slots = [(registry, key) for registry in registries for key in registry]
        slots += [slot for module in modules for slot in _float_settings(module)]
        self._registries = registries
        self._holders, self._keys = [holder for holder, _ in slots], [key for _, key in slots]
        self._values = [holder[key] for holder, key in slots]
        weights = [value for value in (*self._values, *scripted) if isinstance(value, Tensor)]
        self._counted = [weight for weight in weights if not weight.is_inference()]
        self._plain = [
            weight
            for weight in weights
            if type(weight) in (Tensor, nn.Parameter) and weight.layout == torch.strided
        ]
        self._windows = [_window_on(weight) for weight in self._plain if _has_window(weight)]
        self._signs = self._read_signs()

    def is_unchanged(self) -> bool:
        values = map(dict.get, self._holders, self._keys)
        return all(map(operator.is_, values, self._values)) and self._read_signs() == self._signs

    def _read_signs(self) -> tuple[Any, ...]:
        return (
            sum(map(len, self._registries)),
            [getattr(weight, "_version", 0) for weight in self._counted],
            list(map(Tensor.data_ptr, self._plain)),
            list(map(np.ndarray.tobytes, self._windows)),
        )


def _float_settings(module: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """Where a module keeps numbers such as a LoRA scale: as attributes, or in a dict that is one."""
    public = [value for name, value in vars(module).items() if isinstance(value, dict) and name[0] != "_"]
    for holder in (vars(module), *public):
        yield from ((holder, key) for key, value in holder.items() if isinstance(value, float))


def _has_window(weight: Tensor) -> bool:
    return weight.is_cpu and weight.is_contiguous() and weight.is_floating_point() and weight.numel() > 0


def _window_on(weight: Tensor) -> np.ndarray:
    """A live view of the bytes of a few evenly spaced numbers."""
    numbers = weight.detach().view(-1).view(torch.uint8).numpy().view(f"u{weight.element_size()}")
    return numbers[:: 1 + len(numbers) // _GLANCED_NUMBERS]
