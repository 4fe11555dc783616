"""References for the operators that only a compiler's graphs hold: Inductor's and oneDNN's."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from probe_server.replay.rule import OperatorSpec, Rule, always, takes
from probe_server.replay.rules import rule_for
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import NotJudged

aten = torch.ops.aten
RANDOM = (
    "prims.inductor_seed", "prims.inductor_lookup_seed", "prims.inductor_rand", "rngprims.",
    "prims.normal", "prims.uniform",
)  # fmt: skip
_WINDOW = "kernel_size stride padding dilation"
_CONVOLUTION = "X W B padding stride dilation groups"
_UNARY: dict[str, Callable[..., torch.Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "swish": F.silu,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "leaky_relu": F.leaky_relu,
    "hardtanh": F.hardtanh,
}
_BINARY: dict[str, Callable[..., torch.Tensor]] = {
    "add": torch.add,
    "sum": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
}


def _spec(
    parameters: dict[str, Any], reference: Callable[[Arguments], Any], count: int = 1, **rule: Any
) -> OperatorSpec:
    return OperatorSpec(parameters, (None,) * count, Rule(reference=reference, **rule))


def _cast(a: Arguments) -> Any:
    return a.a.to(a.dtype)


def _cast_is_defined(a: Arguments, outputs: list[Any]) -> list[Any]:
    invariant = rule_for("_to_copy").invariant
    assert invariant is not None
    return invariant(Arguments(self=a.a), outputs)


def _broadcast(a: Arguments) -> Any:
    sizes = dict(zip(a.broadcast_dimensions, a.a.shape, strict=True))
    return a.a.reshape([sizes.get(dim, 1) for dim in range(len(a.shape))]).expand(a.shape)


def _softmax_statistics(a: Arguments) -> tuple[Any, Any]:
    peak = a.a.amax(a.dim, keepdim=True)
    return peak, (a.a - peak).exp().sum(a.dim, keepdim=True)


def _window_starts(a: Arguments, pooled: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield each pooled axis, the innermost first, with where its windows begin."""
    for inner, axis in enumerate(reversed(range(len(a.kernel_size)))):
        starts = torch.arange(pooled.shape[-1 - inner]) * a.stride[axis] - a.padding[axis]
        yield axis, starts.view(-1, *[1] * inner)


def _pool_with_offsets(a: Arguments) -> tuple[Any, Any]:
    """An offset is the flat position of the maximum within its window."""
    count = len(a.kernel_size)
    pool = aten.max_pool2d_with_indices if count == 2 else aten.max_pool3d_with_indices
    values, indices = pool(a.self, a.kernel_size, a.stride, a.padding, a.dilation, a.ceil_mode)
    offsets, weight = torch.zeros_like(indices), 1
    for axis, starts in _window_starts(a, values):
        size = a.self.shape[axis - count]
        offsets += (indices % size - starts) // a.dilation[axis] * weight
        indices, weight = indices // size, weight * a.kernel_size[axis]
    return values, offsets.to(torch.int8)


def _offsets_to_indices(a: Arguments) -> Any:
    offsets = a.self.long()
    indices, weight = torch.zeros_like(offsets), 1
    for axis, starts in _window_starts(a, offsets):
        indices += (starts + offsets % a.kernel_size[axis] * a.dilation[axis]) * weight
        offsets, weight = offsets // a.kernel_size[axis], weight * a.input_size[axis]
    return indices


def _activated(x: torch.Tensor, name: str | None, scalars: Any, algorithm: str | None) -> Any:
    if name == "gelu":
        return F.gelu(x, approximate=algorithm or "none")
    if (function := _UNARY.get(name or "none")) is None:
        raise NotJudged("the reference does not know its activation")
    return function(x, *(scalar for scalar in scalars or () if scalar is not None))


def _finished(a: Arguments, product: torch.Tensor) -> Any:
    """Apply what oneDNN fuses after a product: a second operand, an activation, or both."""
    if a.other is None:
        return _activated(product, a.attr, a.scalars, a.algorithm)
    if (combine := _BINARY.get(a.binary_attr or a.attr)) is None or a.alpha not in (None, 1):
        raise NotJudged("the reference does not know how it joins its second operand")
    return _activated(combine(product, a.other), a.unary_attr, a.unary_scalars, a.unary_algorithm)


def _convolution(a: Arguments) -> Any:
    window = a.stride, a.padding, a.dilation, False, [0] * len(a.stride)
    return _finished(a, aten.convolution(a.X, a.W, a.B, *window, a.groups))


_AFTER = dict.fromkeys((
    "other", "attr", "scalars", "algorithm", "binary_attr", "alpha", "unary_attr", "unary_scalars",
    "unary_algorithm",
))  # fmt: skip
_PRIMS = {
    "convert_element_type": _spec(
        takes("a dtype"), _cast, exact=always, invariant=_cast_is_defined
    ),
    "device_put": _spec(takes("a device", non_blocking=False), lambda a: a.a, exact=always),
    "view_of": _spec(takes("a"), lambda a: a.a, exact=always),
    "copy_strided": _spec(takes("a stride"), lambda a: a.a, exact=always),
    "inductor_force_stride_order": _spec(takes("input stride"), lambda a: a.input, exact=always),
    "broadcast_in_dim": _spec(takes("a shape broadcast_dimensions"), _broadcast, exact=always),
    "rev": _spec(takes("a dims"), lambda a: a.a.flip(a.dims), exact=always),
    "iota": _spec(
        takes("length start step dtype device requires_grad"),
        lambda a: (torch.arange(a.length) * a.step + a.start).to(a.dtype),
        exact=always,
    ),
    "fma": _spec(takes("a b c"), lambda a: a.a * a.b + a.c),
    "div": _spec(
        takes("self other"),
        lambda a: a.self.div(
            a.other, rounding_mode=None if a.self.is_floating_point() else "trunc"
        ),
    ),
    "fmod": _spec(takes("self other"), lambda a: a.self.fmod(a.other)),
    "fmax": _spec(takes("self other"), lambda a: a.self.fmax(a.other), exact=always),
    "fmin": _spec(takes("self other"), lambda a: a.self.fmin(a.other), exact=always),
    "sum": _spec(
        takes("inp dims", output_dtype=None),
        lambda a: a.inp.sum(a.dims, dtype=a.output_dtype or a.inp.dtype) if a.dims else a.inp,
    ),
    "var": _spec(
        takes("inp dims", correction=1, output_dtype=None),
        lambda a: a.inp.var(a.dims, correction=a.correction),
    ),
    "prepare_softmax_online": _spec(takes("a dim"), _softmax_statistics, 2),
    "_low_memory_max_pool_with_offsets": _spec(
        takes(f"self {_WINDOW} ceil_mode"), _pool_with_offsets, 2, exact=always
    ),
    "_low_memory_max_pool_offsets_to_indices": _spec(
        takes(f"self input_size {_WINDOW}"), _offsets_to_indices, exact=always
    ),
}
SPECS = {
    **{f"prims.{name}": spec for name, spec in _PRIMS.items()},
    "mkldnn._linear_pointwise": _spec(
        takes("X W B", **_AFTER), lambda a: _finished(a, F.linear(a.X, a.W, a.B))
    ),
    **dict.fromkeys(
        ("mkldnn._convolution_pointwise", "mkldnn._convolution_pointwise_"),
        _spec(takes(_CONVOLUTION, **_AFTER), _convolution),
    ),
    "mkl._mkl_linear": _spec(
        takes("X MKL_W ORI_W B batch_size"), lambda a: F.linear(a.X, a.ORI_W, a.B)
    ),
}
