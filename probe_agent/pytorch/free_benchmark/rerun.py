"""Runs one of the job's API calls again on copies, which the free benchmark perturbs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch

from probe_agent.free_benchmark import adapter
from probe_agent.free_benchmark.adapter import CallTemplate, NotChecked, Way, attempt
from probe_agent.pytorch import compat, devices, operators
from probe_proto import torch_apis
from probe_proto.call import leaves
from probe_proto.torch_precision import precision_flags
from probe_proto.torch_values import PLAIN_TYPES, SWAPPED, is_swapped, tensors_in

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
# Some kernels add in another order when their data is aligned differently.
_ALIGNMENT = 64
_SPECIAL = "it has a sparse, nested, distributed or otherwise special tensor"
_WIDER_DTYPES = {
    way: {getattr(torch, old): getattr(torch, new) for old, new in dtypes.items()}
    for way, dtypes in adapter.WIDER_DTYPES.items()
}
# The calls that a flag lets cut float32 short, and the format with as many bits.
_PRODUCTS = {
    "conv_fp32": re.compile(r"conv"),
    "rnn_fp32": re.compile(r"^VF\."),
    "matmul_fp32": re.compile(r"linear|mm|mv|matmul|einsum|dot|attention|dist|linalg|^VF\."),
}
_SHORT_FORMATS = {"tf32": "float16", "hf32": "float16", "fp16": "float16", "bf16": "bfloat16"}
# Beside the APIs that can be replayed, these too have no effect but their result.
_HARMLESS = re.compile(r"Torch\._foreach_\w+|\w+\.(grid_sample|nan_to_num_?)")
_MOVES = re.compile(r"Tensor\.(__getitem__|cpu|cuda|npu|type|copy_|double|long|int|bool|new_\w+)")


@lru_cache(maxsize=4096)
def computes(api: str) -> bool:
    """Return whether an API has anything to perturb, unlike views, sizes and copies."""
    bare = api.rpartition(".")[2]
    if api.startswith(("Aten.", "NPU.")):
        return True
    if _MOVES.fullmatch(api) or not (torch_apis.resolve(api) or _HARMLESS.fullmatch(api)):
        return False
    schemas = compat.schemas_for_operator(f"aten::{bare}")
    return not schemas or any(
        "Tensor" in str(result.type) and (result.alias_info is None or result.alias_info.is_write)
        for schema in schemas
        for result in schema.returns
    ) or bare.startswith("_foreach_")  # fmt: skip


class Forward:
    """Implements `adapter.Rerun` for a forward call. Make it just before the job's call."""

    def __init__(
        self, api: str, function: Any, args: Any, kwargs: Mapping[str, Any], named: bool
    ) -> None:
        """`named` says that the user asked for this very call. Raises NotChecked."""
        values = list(leaves([args, list(kwargs.values())]))
        originals = adapter.distinct_tensors(values, torch.Tensor)
        _require_repeatable(api, function, values, originals, named)
        places = {tensor.device for tensor in originals}
        self._device_type = min({place.type for place in places} - {"cpu"}, default="cpu")
        if reason := devices.obstacle(self._device_type):
            raise NotChecked(reason)
        self.places = places
        self.inner_format = _inner_format(api, self._device_type)
        self._differentiable = [t.requires_grad for t in originals]
        self._grad_enabled = torch.is_grad_enabled()
        self._autocast = compat.autocast_dtype(self._device_type)
        self._template = CallTemplate(function, args, kwargs, originals)
        with attempt("copying its inputs failed"):
            self.inputs = [_exact_copy(tensor) for tensor in originals]
            self._random_state = _random_state(places)
        self._devices = [tensor.device for tensor in originals]
        self._originals = originals
        self._versions = [_version(tensor) for tensor in originals]
        self._written = [False] * len(originals)

    def finish(self, result: object) -> list[torch.Tensor]:
        """Return the outputs of the job's call that are its own work. Raises NotChecked."""
        originals, self._originals = self._originals, []
        versions = zip(originals, self._versions, strict=True)
        self._written = [_version(tensor) != version for tensor, version in versions]
        if not all(map(torch.equal, self._random_state, _random_state(self.places))):
            raise NotChecked(adapter.RANDOM)
        self._random_state = []
        outputs = self._outputs(result, originals)
        if not all(map(_is_plain, outputs)):
            raise NotChecked(_SPECIAL)
        return outputs

    def offload(self) -> None:
        """Move the copies to the host, until `inputs_on_device` brings them back."""
        self.inputs = [tensor.cpu() for tensor in self.inputs]

    def inputs_on_device(self) -> list[torch.Tensor]:
        return [t.to(device) for t, device in zip(self.inputs, self._devices, strict=True)]

    def run(self, inputs: Sequence[torch.Tensor], way: Way = Way.SAME) -> list[torch.Tensor | None]:
        with attempt(f"it cannot run {way.value}"):
            return [output.detach() for output in self.graph(inputs, way)[1]]

    def graph(
        self, inputs: Sequence[torch.Tensor], way: Way
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Return the leaves that stand for the inputs, and the outputs."""
        starts = [
            _converted(_exact_copy(tensor), way).requires_grad_(differentiable)
            for tensor, differentiable in zip(inputs, self._differentiable, strict=True)
        ]
        # A checkpoint or an offloader must not be handed what our graph saves.
        hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda t: t)
        with torch.set_grad_enabled(self._grad_enabled), hooks, self._autocast_for(way):
            given = [
                start.clone() if written and start.requires_grad else start
                for start, written in zip(starts, self._written, strict=True)
            ]
            result = self._template.call(given, partial(_converted, way=way))
        return starts, self._outputs(result, given)

    def _outputs(self, result: object, given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if result is None:
            return [t for t, written in zip(given, self._written, strict=True) if written]
        return tensors_in(result)

    def _autocast_for(self, way: Way) -> Any:
        """Return the autocast under which the job made the call, unless `way` widens it."""
        if self._autocast is None or way in _WIDER_DTYPES:
            return compat.DisableAutocast()
        device_type = "cpu" if way == Way.HOST else self._device_type
        return torch.autocast(device_type, self._autocast, cache_enabled=False)


class Backward:
    """Implements `adapter.Rerun` for a backward call, given the gradients of some outputs."""

    def __init__(self, forward: Forward, arrived: Mapping[int, torch.Tensor]) -> None:
        if not all(map(_is_plain, arrived.values())) or compat.in_functorch_transform():
            raise NotChecked(_SPECIAL)
        with attempt("copying its inputs failed"):
            self.inputs = [
                *forward.inputs_on_device(),
                *(gradient.detach() for gradient in arrived.values()),
            ]
        self.inner_format = forward.inner_format
        self._forward = forward
        self._positions = list(arrived)

    def run(self, inputs: Sequence[torch.Tensor], way: Way = Way.SAME) -> list[torch.Tensor | None]:
        count = len(self._forward.inputs)
        with attempt(f"it cannot run {way.value}"):
            starts, outputs = self._forward.graph(inputs[:count], way)
            ends = [outputs[position] for position in self._positions]
            arriving = [_exact_copy(g).to(end) for g, end in zip(inputs[count:], ends, strict=True)]
            wanted = [start for start in starts if start.requires_grad]
            with compat.DisableAutocast():
                found = iter(torch.autograd.grad(ends, wanted, arriving, allow_unused=True))
            gradients = [next(found) if start.requires_grad else None for start in starts]
            return [
                g if g is None or g.layout == torch.strided else g.to_dense() for g in gradients
            ]


class TorchTensors:
    """Implements `adapter.Tensors`, on the tensors' own device where it can."""

    @contextmanager
    def computing(self) -> Iterator[None]:
        with torch.no_grad(), compat.DisableAutocast():
            yield

    def format(self, tensor: torch.Tensor) -> str:
        name = str(tensor.dtype).removeprefix("torch.")
        return adapter.REAL_PARTS.get(name, name)

    def values(self, tensor: torch.Tensor, beside: torch.Tensor) -> torch.Tensor:
        place = beside.device
        # Such a chip has no infinity, and our arithmetic must not raise its overflow flag.
        if place.type == "npu" and devices.saturates("npu"):
            place = torch.device("cpu")
        if self.format(beside) in (*adapter.HALVES, "float32"):
            return _real(tensor).float().to(place)
        return _real(tensor).cpu().double()

    def where(self, condition: Any, chosen: Any, other: Any) -> torch.Tensor:
        return torch.where(condition, chosen, other)

    def identical(self, one: torch.Tensor, other: torch.Tensor) -> bool:
        one, other = _real(one), _real(other)
        if one.dtype != other.dtype:
            return not one.numel()
        other = other.to(one.device)
        return torch.equal(one, other) or bool(((one == other) | one.isnan() & other.isnan()).all())

    def scaled(self, tensor: torch.Tensor, factor: float, seed: int | None = None) -> torch.Tensor:
        parts = _real(tensor)
        chosen = _movable(parts)
        if seed is not None:
            generator = torch.Generator().manual_seed(seed)
            coins = torch.empty(parts.shape, dtype=torch.bool, device="cpu")
            coins.bernoulli_(generator=generator).view(-1)[:1] = True
            chosen &= coins.to(parts.device)
        return _like(tensor, torch.where(chosen, parts * factor, parts))

    def flipped(self, tensor: torch.Tensor) -> torch.Tensor:
        parts = _real(tensor)
        bits = parts.view(_BITS[parts.element_size()]) ^ 1
        return _like(tensor, torch.where(_movable(parts), bits.view(parts.dtype), parts))

    def swapped(self, tensor: torch.Tensor) -> torch.Tensor:
        result = tensor.clone()
        if tensor.numel() > 1:
            depth = min(tensor.dim(), 2)
            first, last = (0,) * depth, (-1,) * depth
            result[first], result[last] = tensor[last], tensor[first]
        return result


def _exact_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Copy the strides and the alignment too, so that the same kernel runs in the same way."""
    tensor = tensor.detach()
    offset = int(tensor.storage_offset())
    lead = offset % _ALIGNMENT
    if not tensor.numel() or (tensor.is_contiguous() and not lead):
        return tensor.clone()
    sizes, strides = tensor.shape, tensor.stride()
    extent = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    memory = tensor.as_strided((lead + extent,), (1,), offset - lead).clone()
    return memory.as_strided(sizes, strides, lead).detach()


def _real(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _like(tensor: torch.Tensor, parts: torch.Tensor) -> torch.Tensor:
    return torch.view_as_complex(parts.contiguous()) if tensor.is_complex() else parts


def _movable(parts: torch.Tensor) -> torch.Tensor:
    """Past 1, a probability would trip an assertion in the kernel, which ends a CUDA process."""
    info, size = torch.finfo(parts.dtype), parts.abs()
    return (size > info.smallest_normal) & (size < info.max / 2) & (size != 1)


def _converted(value: Any, way: Way) -> Any:
    """Return a tensor, a dtype or a device as that way of running needs it."""
    dtypes, on_host = _WIDER_DTYPES.get(way, {}), way in (Way.HOST, Way.EXACT)
    if isinstance(value, torch.Tensor):
        return (value.cpu() if on_host else value).to(dtypes.get(value.dtype, value.dtype))
    if isinstance(value, torch.device) and on_host:
        return torch.device("cpu")
    return dtypes.get(value, value) if isinstance(value, torch.dtype) else value


def _require_repeatable(
    api: str, function: Any, values: Sequence[Any], tensors: Sequence[torch.Tensor], named: bool
) -> None:
    if compat.in_functorch_transform():
        raise NotChecked("it runs under a transform such as vmap")
    if not all(map(_is_plain, tensors)):
        raise NotChecked(_SPECIAL)
    if any(map(is_swapped, tensors)):
        raise NotChecked(SWAPPED)
    # cuDNN keeps the state of a recurrent layer's dropout to itself.
    drops_out = api.startswith("VF.") and any(isinstance(v, float) and v > 0 for v in values)
    if drops_out or any(isinstance(value, torch.Generator) for value in values):
        raise NotChecked(adapter.RANDOM)
    packet = getattr(function, "overloadpacket", function)
    if isinstance(packet, compat.OpOverloadPacket):
        overloads = (getattr(packet, name) for name in packet.overloads())
        if any(operators.describe(overload).collective for overload in overloads):
            raise NotChecked(adapter.COLLECTIVE)
        if not named and not packet._qualified_op_name.startswith(("aten::", "npu::")):
            raise NotChecked("a library's own operator may have side effects; name it in list")
    elif any(callable(value) for value in values):
        raise NotChecked(adapter.CALLS_BACK)


def _is_plain(tensor: torch.Tensor) -> bool:
    special = tensor.is_nested or tensor.is_meta or tensor.is_quantized
    return type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided and not special


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _random_state(places: set[torch.device]) -> list[torch.Tensor]:
    states = [torch.get_rng_state()]
    for place in sorted(places, key=str):
        if place.type != "cpu":
            states.append(getattr(torch, place.type).get_rng_state(place))
    return states


def _inner_format(api: str, device_type: str) -> str | None:
    for flag, pattern in _PRODUCTS.items():
        if pattern.search(api):
            return _SHORT_FORMATS.get(precision_flags(device_type).get(flag, ""))
    return None
