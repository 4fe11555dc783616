"""Runs a call on the device, forward and then backward, and describes what ran as calls."""

import importlib
from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from importlib import util
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from probe_proto.call import Call, Site, Tensor, Value, leaves, map_leaves, stored_shape
from probe_proto.errors import UsageError
from probe_proto.torch_operators import computes, is_random
from probe_proto.torch_precision import precision_flags
from probe_proto.torch_values import dtype_name, read_elements, tensors_in, to_symbol
from probe_server.dumps.elements import TensorRecord
from probe_server.replay.api.trace import address
from probe_server.replay.skip_reasons import NotJudged
from probe_server.run_ut.arguments import Inputs
from probe_server.run_ut.functions import Function

# The gaps of a strided view are allocated too, up to this many times its elements.
_MOST_SPAN = 64


@dataclass(frozen=True)
class Device:
    """The device on which calls are run again."""

    place: torch.device
    precision: dict[str, str]

    @property
    def is_host(self) -> bool:
        return self.place.type == "cpu"

    def synchronize(self) -> None:
        if not self.is_host:
            getattr(torch, self.place.type).synchronize()

    def seed(self, number: int) -> None:
        """Seed this device alone. `torch.manual_seed` takes a millisecond over absent ones."""
        torch.default_generator.manual_seed(number)
        if not self.is_host:
            getattr(torch, self.place.type).manual_seed(number)

    def is_sound(self) -> bool:
        """Whether kernels still run. After some failures, every later one fails too."""
        try:
            self.synchronize()
            return bool((torch.ones(1).to(self.place) + 1).cpu().isfinite())
        except RuntimeError:
            return False


def select_device(name: str, jit_compile: bool) -> Device:
    """Make a device current: `npu:1`, `cpu`, or `1` for an NPU, else a GPU, else the CPU."""
    kind, _, number = ("", "", name) if name.isdigit() else name.partition(":")
    if kind in ("", "npu") and util.find_spec("torch_npu"):
        try:
            importlib.import_module("torch_npu")
        except Exception as error:
            raise UsageError(
                f"torch_npu is installed but cannot be loaded ({error}); source CANN's "
                "set_env.sh, or check on the CPU with `-d cpu`"
            ) from None
    kind = kind or next((each for each in ("npu", "cuda") if _count(each)), "cpu")
    if kind == "cpu":
        return Device(torch.device("cpu"), precision_flags(kind))
    if (index := int(number or 0)) >= (count := _count(kind)):
        raise UsageError(
            f"-d {name}: this machine has {count} of the kind {kind}, numbered from 0; choose one "
            "that it has, or `-d cpu`"
        )
    module, place = getattr(torch, kind), torch.device(kind, index)
    module.set_device(place)
    if kind == "npu":
        module.set_compile_mode(jit_compile=jit_compile)
        if hasattr(module, "config"):
            module.config.allow_internal_format = jit_compile
    return Device(place, precision_flags(kind))


def _count(kind: str) -> int:
    module = getattr(torch, kind, None)
    return int(module.device_count()) if module is not None and module.is_available() else 0


class TensorReader:
    """Turns live values into a call's. It numbers storages, to show which tensors share one."""

    def __init__(self) -> None:
        self._storages: dict[Hashable, int] = {}

    def tensor(self, live: torch.Tensor) -> Tensor:
        if live.layout != torch.strided or live.is_nested or live.is_quantized:
            raise NotJudged("sparse, nested and quantized tensors cannot be judged")
        storage = self._storages.setdefault(address(live), len(self._storages))
        name, offset = dtype_name(live.dtype), int(live.storage_offset())
        layout = tuple(live.shape), live.stride()
        data = read_elements(live.detach())
        return Tensor(name, *layout, data, storage, offset, str(live.device), live.requires_grad)

    def value(self, live: Any) -> Value:
        converted: Value = map_leaves(self._leaf, live)
        return converted

    def arguments(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[Value, ...], dict[str, Value]]:
        return tuple(map(self.value, args)), {key: self.value(v) for key, v in kwargs.items()}

    def writes(self, live: list[torch.Tensor], before: list[Tensor]) -> dict[int, Tensor]:
        after = enumerate(map(self.tensor, live))
        return {
            at: now
            for at, now in after
            if (now.data, now.shape) != (before[at].data, before[at].shape)
        }

    def _leaf(self, live: Any) -> Value:
        if isinstance(live, torch.Tensor):
            return self.tensor(live)
        if live is None or isinstance(live, bool | int | float | complex | str):
            return live
        if (symbol := to_symbol(live)) is None:
            raise NotJudged(f"a value of the type {type(live).__name__} cannot be judged")
        return symbol


class Kernel(NamedTuple):
    operator: Any
    results: list[torch.Tensor]
    call: Call | None


class KernelRecorder(TorchDispatchMode):
    """A dispatch mode that lists the kernels that compute, each with its call if it `copies`."""

    def __init__(self, device: Device, copies: bool) -> None:
        TorchDispatchMode.__init__(self)
        self.kernels: list[Kernel] = []
        self._device = device
        self._copies = copies

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @property
    def draws(self) -> bool:
        """Whether a kernel is random. A draw can be followed only kernel by kernel."""
        return any(is_random(kernel.operator) for kernel in self.kernels)

    @property
    def calls(self) -> list[Call]:
        return [kernel.call for kernel in self.kernels if kernel.call is not None]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not computes(func):
            return func(*args, **kwargs)
        if not self._copies:
            self.kernels.append(Kernel(func, [], None))
            return func(*args, **kwargs)
        reader = TensorReader()
        self._device.synchronize()
        call = Call(str(func), Site(), str(func._schema), *reader.arguments(args, kwargs))
        result = func(*args, **kwargs)
        self._device.synchronize()
        call = replace(
            call,
            result=reader.value(result),
            writes=reader.writes(tensors_in(args, list(kwargs.values())), call.inputs),
            precision=self._device.precision,
        )
        self.kernels.append(Kernel(func, tensors_in(result), call))
        return result


class Run:
    """One run of a call on the device. The constructor runs the forward."""

    def __init__(
        self,
        function: Function,
        inputs: Inputs,
        device: Device,
        autocast: torch.dtype | None,
        tracks: bool,
    ) -> None:
        assert function.run is not None
        self.function, self.autocast = function, autocast
        self._device = device
        self._reader = TensorReader()
        args, kwargs = _placed(inputs, device, tracks)
        self._inputs = tensors_in(args, list(kwargs.values()))
        # Each is an `_Attached`. It stays the input's own if the call writes in place.
        self._nodes: list[Any] = [tensor.grad_fn for tensor in self._inputs]
        call = Call(function.operator, Site(), "", *self._reader.arguments(args, kwargs))
        lowered = torch.autocast(device.place.type, autocast) if autocast else nullcontext()
        self.recorder = KernelRecorder(device, copies=not function.whole)
        with torch.set_grad_enabled(tracks), lowered, self.recorder:
            self.result = function.run(*args, **kwargs)
        device.synchronize()
        self.outputs = self._inputs[:1] if self.result is None else tensors_in(self.result)
        self.call = replace(
            call,
            schema=self._schema(),
            result=self._reader.value(self.result),
            writes=self._reader.writes(self._inputs, call.inputs),
            precision={**device.precision, **autocast_flag(autocast)},
        )

    @property
    def calls(self) -> list[Call]:
        return [self.call] if self.function.whole else self.recorder.calls

    @property
    def in_place(self) -> bool:
        return any(output is tensor for output in self.outputs for tensor in self._inputs)

    def last_node_inputs(self) -> list[int | None] | None:
        """Return which input each gradient of its last autograd node goes to.

        None if that node is not the whole call.
        """
        node = next((output.grad_fn for output in self.outputs if output.grad_fn), None)
        if node is None:
            return None
        places = {own: at for at, own in enumerate(self._nodes) if own is not None}
        following = [each for each, _ in node.next_functions]
        if any(each is not None and each not in places for each in following):
            return None
        return [places.get(each) for each in following]

    def backward(self, incoming: Sequence[torch.Tensor | None]) -> list[Call]:
        """Run the backward from a gradient or None for each output, and return what computed."""
        pairs = [(o, g) for o, g in zip(self.outputs, incoming, strict=True) if g is not None]
        nodes: dict[int, Any] = {}
        for at, node in enumerate(self._nodes):
            if node is not None and not any(self._inputs[at] is t for t in self._inputs[:at]):
                nodes[at] = node
        if not nodes or not pairs or not all(output.requires_grad for output, _ in pairs):
            raise NotJudged("no gradient passes through it when it is run again")
        sent = [gradient.to(output.dtype).to(output.device) for output, gradient in pairs]
        entering = iter([self._reader.tensor(gradient) for gradient in sent])
        recorder = KernelRecorder(self._device, copies=not self.function.whole)
        anchors = [node.anchor for node in nodes.values()]
        with recorder:
            torch.autograd.grad([output for output, _ in pairs], anchors, sent, allow_unused=True)
        self._device.synchronize()
        if not self.function.whole or not recorder.kernels:
            return recorder.calls
        gradients = {at: node.gradient for at, node in nodes.items()}
        leaving = [tensors_in(gradients.get(at)) for at in range(len(self._inputs))]
        arrived: list[Value] = [None if g is None else next(entering) for g in incoming]
        return [as_backward(self.call, arrived, self._reader.value(leaving))]

    def _schema(self) -> str:
        """Return a fused operator's schema, by which its reference binds the arguments."""
        name = self.function.operator.replace("NPU.", "npu::", 1)
        schemas = (kernel.operator._schema for kernel in self.recorder.kernels)
        return next((str(schema) for schema in schemas if schema.name == name), "")


def as_backward(forward: Call, incoming: list[Value], gradients: Value) -> Call:
    outputs = list(leaves(forward.result)) if forward.operator.startswith("NPU.") else None
    site = Site(backward=True)
    return replace(
        forward, site=site, result=gradients, writes={}, outputs=outputs, incoming=incoming
    )


def autocast_flag(dtype: torch.dtype | None) -> dict[str, str]:
    return {"autocast": dtype_name(dtype)} if dtype else {}


def _placed(inputs: Inputs, device: Device, tracks: bool) -> tuple[list[Any], dict[str, Any]]:
    tensors = {id(t): t for t in tensors_in(inputs.args, list(inputs.kwargs.values()))}
    # A job on an accelerator keeps some arguments, such as lengths, on the host.
    on_host = {key for key in tensors if inputs.records[key].fields.get("device") == "cpu"}
    copies = {}
    for key, host in tensors.items():
        target = host.device if key in on_host and len(on_host) < len(tensors) else device.place
        copies[key] = _copy(host, inputs.records[key], target, tracks)

    def place(leaf: Any) -> Any:
        return device.place if isinstance(leaf, torch.device) else copies.get(id(leaf), leaf)

    kwargs = {key: map_leaves(place, value) for key, value in inputs.kwargs.items()}
    if isinstance(kwargs.get("device"), str | int):
        kwargs["device"] = device.place
    kwargs.pop("pin_memory", None)
    return map_leaves(place, inputs.args), kwargs


def _copy(
    host: torch.Tensor, record: TensorRecord, place: torch.device, tracks: bool
) -> torch.Tensor:
    """Return a copy with the job's strides. It is no leaf, so that it can be written in place."""
    wanted = (
        tracks and bool(record.requires_grad) and (host.is_floating_point() or host.is_complex())
    )
    strides = record.strides or host.stride()
    span = 1 + sum((size - 1) * step for size, step in zip(host.shape, strides, strict=True))
    if strides == host.stride() or not host.numel() or span > _MOST_SPAN * host.numel():
        tensor = host.to(place, copy=True)
    else:
        memory, sizes = host.new_zeros(span), stored_shape(host.shape, strides)
        memory.as_strided(sizes, strides).copy_(host[tuple(map(slice, sizes))])
        tensor = memory.to(place).as_strided(host.shape, strides).detach()
    return _Attached.apply(tensor, torch.empty(0, requires_grad=True)) if wanted else tensor  # type: ignore[no-untyped-call]


class _Attached(torch.autograd.Function):
    """A node that gives a tensor a history without copying it, and keeps the gradient that comes.

    Asking for the gradient of `anchor` runs it. torch 2.1 cannot be asked for that of an edge.
    """

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        ctx.anchor, ctx.gradient = anchor, None
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[None, None]:
        ctx.gradient = gradient
        return None, None
