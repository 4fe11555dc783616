"""Runs the device's kernels on host aliases of its tensors."""

import contextlib
import functools
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

from torch_npu import chip, faults, memory, pinned, streams

aten = torch.ops.aten
_fallback = torch.library.Library("_", "IMPL")
_library = torch.library.Library("aten", "IMPL")

# PyTorch would take these apart, or hand them to an operator that only it can route.
_WHOLE = (
    aten.convolution.default, aten.convolution_backward.default, aten.native_layer_norm.default,
    aten.native_group_norm.default, aten.silu_backward.default, aten.mish_backward.default,
)  # fmt: skip
# The unit's name, and the positions of its factors.
_CUBE = {
    "aten.convolution": ("CONV", 0, 1), "aten.convolution_backward": ("CONV", 0, 1, 2),
    "aten.matmul": ("MATMUL", 0, 1), "aten.matmul_backward": ("MATMUL", 0, 1, 2),
    "aten.mm": ("MATMUL", 0, 1), "aten.bmm": ("MATMUL", 0, 1), "aten.addmm": ("MATMUL", 1, 2),
    "aten.baddbmm": ("MATMUL", 1, 2), "npu.npu_linear": ("MATMUL", 0, 1),
    "npu.npu_linear_backward": ("MATMUL", 0, 1, 2),
}  # fmt: skip
_ALLOCATIONS = ("aten.empty", "aten.empty_strided", "aten.resize_")
_RAW = (
    aten.set_.source_Storage, aten.set_.source_Storage_storage_offset, aten.view.dtype,
)  # fmt: skip


def install():
    _fallback.fallback(_run_any, "PrivateUse1")
    for overload in _WHOLE:
        _library.impl(overload, functools.partial(_run_any, overload), "PrivateUse1")
    for overload in _RAW:
        _library.impl(overload, functools.partial(_reinterpret, overload), "PrivateUse1")
    _library.impl("_copy_from", _copy_from, "PrivateUse1")
    _library.impl("_to_copy", _to_copy, "PrivateUse1")
    _library.impl("_local_scalar_dense", lambda tensor: tensor.cpu().item(), "PrivateUse1")
    _library.impl("record_stream", lambda tensor, stream: None, "PrivateUse1")


@contextlib.contextmanager
def inside_kernel():
    """What a kernel does is hidden from the job's hooks, as C++ would be."""
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
        yield


def launch(overload, kernel, /, *args, **kwargs):
    """Run `kernel`, which computes on the host, as the device's kernel for `overload`."""
    stream = streams.current_stream()
    if str(overload.overloadpacket) not in _ALLOCATIONS:
        stream.advance()
        if stream.graph is not None:
            return _record(stream.graph, overload, kernel, args, kwargs)
    with inside_kernel():
        return _execute(overload, kernel, args, kwargs)


def _run_any(overload, *args, **kwargs):
    if overload.is_view or overload is aten.set_.source_Tensor:
        return overload.redispatch(memory.CPU_KEYS, *args, **kwargs)
    return launch(overload, overload, *args, **kwargs)


def _execute(overload, kernel, args, kwargs):
    name, owners = str(overload.overloadpacket), {}

    def lower(value):
        if not memory.is_on_device(value):
            return torch.device("cpu") if isinstance(value, torch._C.device) else value
        host = memory.to_host(value)
        owners[id(host)] = value, host
        return host

    def lift(value):
        if not isinstance(value, torch.Tensor):
            return value
        return owners[id(value)][0] if id(value) in owners else memory.to_device(value)

    args, kwargs = tree_map(lower, (list(args), kwargs))
    unit, *factors = _CUBE.get(name, ("",))
    for position in factors:
        args[position] = chip.cube_input(args[position], unit)
    random = torch.Tag.nondeterministic_seeded in overload.tags
    with chip.drawing() if random else contextlib.nullcontext():
        result = kernel(*args, **kwargs)
    written = _written(overload, args, kwargs)
    outputs = [t for t in (*written, *tree_leaves(result)) if isinstance(t, torch.Tensor)]
    if name not in _ALLOCATIONS:
        _misbehave(name, outputs)
    for host in written:
        if id(host) in owners:
            memory.write_back(*owners[id(host)])
    return tree_map(lift, result)


def _misbehave(name, outputs):
    if faults.is_planted(name):
        faults.spoil(outputs[0])
    if faults.is_planted(f"crash:{name}"):
        streams.current_stream().failure = name
    for output in outputs:
        chip.saturate(output)


def _written(overload, args, kwargs):
    values = [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(overload._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return [value for value in tree_leaves(values) if value is not None]


def _record(graph, overload, kernel, args, kwargs):
    """Nothing runs until the graph is replayed, so new outputs hold zeros."""
    with inside_kernel():
        written = [(t, memory.to_host(t).clone()) for t in _written(overload, args, kwargs)]
        result = _execute(overload, kernel, args, kwargs)
        for output in filter(memory.is_on_device, tree_leaves(result)):
            memory.to_host(output).zero_()
        for tensor, before in written:
            if before.numel():
                memory.to_host(tensor).copy_(before)

    def replay():
        again = launch(overload, kernel, *args, **kwargs)
        for output, value in zip(tree_leaves(result), tree_leaves(again), strict=True):
            if output is not value:
                output.copy_(value)

    graph.launches.append(replay)
    return result


def _reinterpret(overload, tensor, *args):
    storage = args[0] if isinstance(args[0], torch.UntypedStorage) else tensor.untyped_storage()
    if getattr(storage, "acl_format", memory.ND) not in memory.PLAIN_FORMATS:
        raise RuntimeError("the bytes of a private format cannot be reinterpreted")
    return overload.redispatch(memory.CPU_KEYS, tensor, *args)


def _copy_from(source, target, non_blocking=False):
    if memory.is_on_device(source) and memory.is_on_device(target):
        return launch(aten.copy_.default, aten.copy_.default, target, source)

    def transfer():
        with inside_kernel():
            host = memory.to_host(target) if memory.is_on_device(target) else target
            with torch._C._AutoDispatchBelowADInplaceOrView():
                host.copy_(memory.to_host(source) if memory.is_on_device(source) else source)
            if host is not target:
                memory.write_back(target, host)

    stream = streams.current_stream()
    if non_blocking and pinned.is_pinned(source if memory.is_on_device(target) else target):
        stream.copies.append(transfer)
    else:
        stream.synchronize()
        transfer()
    return target


def _to_copy(source, dtype=None, device=None, non_blocking=False, memory_format=None, **ignored):
    with inside_kernel():
        if dtype == torch.float64 != source.dtype and device is None:
            warnings.warn("the device has no float64, so the cast gives float32", stacklevel=1)
            dtype = torch.float32
        form = memory_format or torch.preserve_format
        if memory.is_on_device(source) and (device is None or device.type == "npu"):
            cast = functools.partial(aten._to_copy.default, dtype=dtype, memory_format=form)
            return launch(aten._to_copy.default, cast, source)
        target = torch.empty_like(source, dtype=dtype, device=device, memory_format=form)
        if non_blocking and target.is_cpu:
            pinned.pin(target).zero_()
        return target if target.is_meta else _copy_from(source, target, non_blocking)
