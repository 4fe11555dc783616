"""Hands a spec to the replay of whole APIs, allowing for the ways in which MindSpore differs."""

from dataclasses import replace
from typing import Any

import torch

from probe_proto.call import Call, Tensor, leaves
from probe_proto.torch_values import to_torch
from probe_server.replay import formats, operands
from probe_server.replay.api import backward, forward
from probe_server.replay.mindspore.spec import ApiSpec, Reference
from probe_server.replay.operands import Operand
from probe_server.replay.replay import Replay
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

_HALVES = ("bfloat16", "float16")


def replay(call: Call, spec: ApiSpec, given: Arguments) -> Replay:
    """Return the replay. Dtypes are not judged: they follow MindSpore's promotion and `amp`."""
    direction = _backward if call.site.backward else _forward
    on_npu = any(tensor.device.startswith("npu") for tensor in call.inputs)
    flags = {"conv_fp32": "hf32"} if on_npu else {}  # MindSpore's default.
    if half := _cast_inside(call, given):
        flags["autocast"] = half
    found = direction(replace(call, precision={**flags, **call.precision}), spec, given)
    working = getattr(torch, half) if half else found.working_dtype
    return replace(found, dtypes="unknown", working_dtype=working)


def _cast_inside(call: Call, given: Arguments) -> str:
    """Return the 16-bit dtype that `amp` or `to_float` cast to inside, if the result shows one."""
    shown = leaves(call.incoming if call.site.backward else call.result)
    result = next((tensor.dtype for tensor in shown if isinstance(tensor, Tensor)), "")
    inputs = {tensor.dtype for tensor in call.inputs if tensor.shape}
    if given.get("dtype") is not None or (result == "float32") == ("float32" in inputs):
        return ""
    narrow = inputs if result == "float32" else {result}
    return next((dtype for dtype in _HALVES if dtype in narrow), "")


def _forward(call: Call, spec: ApiSpec, given: Arguments) -> Replay:
    first = next(iter(given))
    # Where nothing was written, as by `+=` in older releases, the result is all there is to judge.
    seen = call.result is None or getattr(given[first], "after", None)
    writes = (spec.in_place or given.get("inplace")) and seen
    observed = list(leaves(call.result))
    if spec.in_place or given.get("inplace"):
        operands.require_inputs(call)

    def run(a: Arguments) -> Any:
        result = spec.reference(a)
        if isinstance(call, operands.Recorded) and all(value is None for value in leaves(result)):
            raise NotJudged("the dump does not hold the arguments that it writes")
        for expected, actual in zip(leaves(result), observed, strict=False):
            _require_same_kind(expected, actual)
        return a[first].copy_(result) if writes else result

    found = forward.replay(call, run, given)
    # MindSpore does not tell which tensors share memory, so another input may rightly change too.
    return replace(found, overwritten=[]) if writes else found


def _require_same_kind(expected: Any, actual: Any) -> None:
    if isinstance(expected, torch.Tensor) and isinstance(actual, Tensor):
        kinds = formats.is_inexact(expected.dtype), expected.dtype == torch.bool
        if kinds != (_is_inexact(actual), actual.dtype == "bool"):
            raise NotJudged("the template does not cover MindSpore's promotion of these dtypes")


def _backward(call: Call, spec: ApiSpec, given: Arguments) -> Replay:
    call = without_idle_gradients(call, [given[key] for key in spec.constants])
    found = backward.replay(call, spec.reference, given)
    if spec.corners is None:
        return found
    return replace(found, rule=replace(found.rule, invariant=_off_corners(spec.corners)))


def without_idle_gradients(call: Call, constants: list[Any]) -> Call:
    """Drop the zeros that MindSpore passes as the gradients of labels and unused outputs."""
    fixed = [operand.before for operand in leaves(constants) if isinstance(operand, Operand)]
    result = call.result
    if isinstance(result, list) and len(result) == len(call.inputs):
        result = [
            gradient if _is_inexact(source) and all(source is not t for t in fixed) else None
            for source, gradient in zip(call.inputs, result, strict=True)
        ]
    incoming = [gradient if _is_inexact(gradient) else None for gradient in leaves(call.incoming)]
    used = [g if g is not None and to_torch(g).any() else None for g in incoming]
    return replace(call, result=result, incoming=used if any(used) else incoming)


def _is_inexact(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and ("float" in tensor.dtype or "complex" in tensor.dtype)


def _off_corners(corners: Reference) -> Any:
    def invariant(a: Arguments, gradients: list[Any]) -> list[Any]:
        marks = corners(a)

        def blanked(gradient: torch.Tensor) -> torch.Tensor:
            shape = torch.broadcast_shapes(marks.shape, gradient.shape)
            return gradient.masked_fill(marks.expand(shape).sum_to_size(gradient.shape) > 0, 0)

        return list(map(blanked, gradients))

    return invariant
