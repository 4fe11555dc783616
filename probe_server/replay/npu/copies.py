"""Casts, changes of storage format and transposes, which have one answer, and their gradients."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from probe_server.replay.rule import OperatorSpec, Rule, Sum, always, one_result, takes
from probe_server.replay.rules import rule_for
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

# PyTorch's own codes, then from 256 on those of Ascend's runtime.
_DTYPE_CODES = {
    0: torch.uint8, 1: torch.int8, 2: torch.int16, 3: torch.int32, 4: torch.int64,
    5: torch.float16, 6: torch.float32, 7: torch.float64, 9: torch.complex64,
    10: torch.complex128, 11: torch.bool, 15: torch.bfloat16,
    256: torch.float32, 257: torch.float16, 258: torch.int8, 259: torch.int32, 260: torch.uint8,
    262: torch.int16, 265: torch.int64, 267: torch.float64, 268: torch.bool, 283: torch.bfloat16,
}  # fmt: skip


def dtype_of(code: int | torch.dtype) -> torch.dtype:
    dtype = code if isinstance(code, torch.dtype) else _DTYPE_CODES.get(code)
    if dtype is None or dtype not in _DTYPE_CODES.values():
        raise NotJudged(f"the reference does not know how the device makes the dtype {code}")
    return dtype


def _with_target(a: Arguments, observed: list[Any]) -> Arguments:
    """The device has no float64, and may give float32 for it."""
    dtype = dtype_of(a.dtype)
    if a.get("grad_dtype") is not None:
        dtype_of(a.grad_dtype)  # It may say that the bytes of the gradient are a packed format.
    if dtype == torch.float64 and getattr(observed[0], "dtype", None) == torch.float32:
        dtype = torch.float32
    return a.replaced(dtype=dtype, self=a.self if "self" in a else a.grad)


def _cast(parameters: dict[str, Any]) -> OperatorSpec:
    """`input_dtype` says that the input's bytes are a packed format of 4 or 8 bits."""
    rule = replace(
        rule_for("_to_copy"), prepare=_with_target, reference=lambda a: a.self.to(a.dtype)
    )
    return OperatorSpec(parameters, (lambda a: a.dtype,), rule, unsupported=("input_dtype",))


def _copy_into(a: Arguments) -> Any:
    return a.self if a.src is None else a.src.to(a.self.dtype).expand(a.self.shape)


def _unpacked(a: Arguments, observed: list[Any]) -> Arguments:
    """With a dtype given, the bytes of any tensor but a 16-bit float may be a packed format."""
    plain = a.self.dtype in (torch.float16, torch.bfloat16)
    if a.input_dtype is not None:
        plain &= dtype_of(a.input_dtype) == a.self.dtype
    if not plain and (a.customize_dtype is not None or a.input_dtype is not None):
        raise NotJudged("the reference does not cover a packed format of 4 or 8 bits")
    return a


def _format_cast(reference: Callable[[Arguments], Any], **overloads: None) -> OperatorSpec:
    """The values stay. Only the way that the device stores them changes."""
    parameters = takes("self", acl_format=None, **overloads, customize_dtype=None, input_dtype=None)
    return one_result(parameters, "self", reference, exact=always, prepare=_unpacked)


def _confusion_transpose(a: Arguments) -> Any:
    if a.transpose_first:
        return a.self.permute(a.perm).reshape(a.shape)
    return a.self.reshape(a.shape).permute(a.perm)


def _confusion_transpose_backward(a: Arguments) -> Any:
    """It is given the input's shape, and the opposite of the forward call's flag."""
    perm = [axis % len(a.perm) for axis in a.perm]
    inverse = [perm.index(axis) for axis in range(len(perm))]
    if a.transpose_first:
        return a.grad.permute(inverse).reshape(a.shape)
    return a.grad.reshape([a.shape[axis] for axis in perm]).permute(inverse)


def _gather_backward(a: Arguments) -> Any:
    return a.grad.new_zeros(a.self_size).scatter_add(a.dim, a.index, a.grad)


def _repeat_interleave_backward(a: Arguments) -> Tensor:
    source, dim = (a.self.flatten(), 0) if a.dim is None else (a.self, a.dim)
    origins = torch.arange(source.shape[dim], device=source.device).repeat_interleave(a.repeats)
    return torch.zeros_like(source).index_add(dim, origins, a.grad).reshape(a.self.shape)


_exact = partial(one_result, exact=always)
_REPEAT_INTERLEAVE_BACKWARD = one_result(
    takes("grad self repeats", dim=None), "grad", _repeat_interleave_backward, sum=Sum()
)

SPECS = {
    "npu.npu_dtype_cast": _cast(takes("self dtype", input_dtype=None)),
    "npu._npu_dtype_cast": _cast(takes("self dtype")),
    "npu.npu_dtype_cast_backward": _cast(takes("grad dtype", grad_dtype=None, input_dtype=None)),
    "npu._npu_dtype_cast_backward": _cast(takes("grad dtype")),
    "npu.npu_dtype_cast_": OperatorSpec(
        takes("self src"), ("self",), replace(rule_for("copy"), reference=_copy_into)
    ),
    "npu.npu_format_cast": _format_cast(lambda a: a.self, dst=None),
    "npu._npu_format_cast": _format_cast(lambda a: a.self),
    "npu.npu_format_cast_": _format_cast(_copy_into, src=None),
    "npu.npu_transpose": _exact(
        takes("self perm", require_contiguous=True), "self", lambda a: a.self.permute(a.perm)
    ),
    "npu.npu_confusion_transpose": _exact(
        takes("self perm shape transpose_first"), "self", _confusion_transpose
    ),
    "npu.npu_confusion_transpose_backward": _exact(
        takes("grad perm shape transpose_first"), "grad", _confusion_transpose_backward
    ),
    "npu.npu_sort_v2": _exact(
        takes("self", dim=-1, descending=False),
        "self",
        lambda a: a.self.sort(a.dim, descending=a.descending).values,
    ),
    "npu.npu_gather_backward": OperatorSpec(
        takes("grad self_size dim index", sparse_grad=False),
        ("grad",),
        Rule(reference=_gather_backward, sum=Sum()),
        unsupported=("sparse_grad",),
    ),
    "npu.repeat_interleave_backward_int": _REPEAT_INTERLEAVE_BACKWARD,
    "npu.repeat_interleave_backward_tensor": _REPEAT_INTERLEAVE_BACKWARD,
}
