"""Runs one of the job's API calls again on copies, which the free benchmark perturbs."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import mindspore
import numpy

from probe_agent.free_benchmark import adapter
from probe_agent.free_benchmark.adapter import (
    REAL_PARTS,
    WIDER_DTYPES,
    CallTemplate,
    NotChecked,
    Way,
    attempt,
)
from probe_agent.mindspore import runtime, values
from probe_agent.mindspore.hooks import catalog
from probe_agent.mindspore.hooks.wrappers import ApiCall
from probe_agent.mindspore.values import Array
from probe_agent.online.gaps import Unreadable
from probe_proto.call import Tensor, leaves, map_leaves

# A second draw would move the job's generator, and MindSpore does not show all their states.
_DRAWS = re.compile(
    r"dropout|rand|normal(?!i)|bernoulli|uniform|multinomial|gumbel|rrelu|^(random)?shuffle"
    r"|laplace|^gamma|poisson|sampler?$(?<!gridsample)|choice|exponential|fractional|cauchy"
)
_SEEDS = re.compile(r"seed|generator", re.IGNORECASE)
# Their later outputs are for their backward. They may hold whatever was in the memory, or the mean
# of an input that is already centred, which is all rounding.
_WORKSPACES = re.compile(
    r"Primitive\.((Batch|Layer|Group|Instance)Norm|LSTM|GRU|FlashAttention)\w*"
)
_LOWEST_HALF = -65504.0
_CHANCES = ("dropout", "dropout_p", "keep_prob")


class Copy(NamedTuple):
    """A tensor on the host, which free_benchmark.csv describes in MindSpore's words."""

    stored: Tensor

    @property
    def dtype(self) -> str:
        return values.DTYPES[self.stored.dtype]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape


class Forward:
    """Implements `adapter.Rerun` for a forward call. Make it just before the job's call."""

    inner_format = None

    def __init__(self, call: ApiCall, named: bool, mixed: bool) -> None:
        """Copy the inputs, or raise NotChecked.

        `named` says that the user asked for this very call, and `mixed` that mixed precision may
        cast its inputs.
        """
        given = list(leaves([list(call.args), list(call.kwargs.values())]))
        _require_repeatable(call, given, named)
        originals = adapter.distinct_tensors(given, mindspore._c_expression.TensorPy)
        self.template = CallTemplate(call.function, call.args, call.kwargs, originals)
        self._are_parameters = [isinstance(t, mindspore.Parameter) for t in originals]
        self._originals = originals
        # A copy is contiguous, and so may get another kernel than the job's tensor did.
        self.is_faithful = not mixed and all(tensor.is_contiguous() for tensor in originals)
        self.mixed = mixed
        self._first_only = bool(_WORKSPACES.fullmatch(call.api.name))
        self.inputs = copies_of(originals)

    def writes_an_input(self) -> bool:
        pairs = zip(copies_of(self._originals), self.inputs, strict=True)
        return any(now.stored.data != before.stored.data for now, before in pairs)

    def finish(self, result: object) -> list[Any]:
        """Return the outputs of the job's call, and let go of its inputs."""
        originals, self._originals = self._originals, []
        outputs = self.outputs(result, originals)
        dtype = str(outputs[0].dtype).lower() if outputs else ""
        if self.mixed and "float" in dtype:  # The second run is outside the Cell that casts.
            self.inputs = [_as(copy, dtype) for copy in self.inputs]
        return outputs

    def outputs(self, result: object, given: Sequence[Any]) -> list[Any]:
        found = list(given[:1]) if result is None else _tensors(result)
        return found[:1] if self._first_only else found

    def in_float32(self, result: object) -> object:
        """Run on the job's own tensors, so that gradients reach them. Raises NotChecked."""
        with attempt("it cannot run in float32"):
            given = [
                _cast(tensor, _dtype_in(tensor.dtype, Way.RAISED)) for tensor in self._originals
            ]
            better = iter(_tensors(self.call_with(given, Way.RAISED)))
            fixed = map_leaves(
                lambda old: _cast(next(better), old.dtype) if values.is_tensor(old) else old, result
            )
            runtime.wait_for_our_own()
        return fixed

    def run(self, inputs: Sequence[Copy], way: Way = Way.SAME) -> list[Copy]:
        with attempt(f"it cannot run {way.value}"), runtime.graphs._no_grad():
            given = self.uploaded(inputs, way, as_parameters=True)
            outputs = self.outputs(self.call_with(given, way), given)
            runtime.wait_for_our_own()
        return copies_of(outputs)

    def uploaded(self, inputs: Sequence[Copy], way: Way, as_parameters: bool) -> list[Any]:
        tensors = [_upload(copy.stored, way) for copy in inputs]
        return [
            mindspore.Parameter(tensor, requires_grad=False) if wanted and as_parameters else tensor
            for tensor, wanted in zip(tensors, self._are_parameters, strict=True)
        ]

    def call_with(self, given: Sequence[Any], way: Way) -> object:
        in_half = (
            way is not Way.SAME and bool(self.inputs) and self.inputs[0].stored.dtype == "float16"
        )

        def convert(leaf: Any) -> Any:
            if in_half and isinstance(leaf, float) and leaf < _LOWEST_HALF:
                return -math.inf  # A mask, which is meant to overflow.
            return _dtype_in(leaf, way) if values.is_dtype(leaf) else leaf

        return self.template.call(given, convert)


class Backward:
    """Implements `adapter.Rerun` for a backward call. Run it outside any gradient function."""

    inner_format = None

    def __init__(self, forward: Forward, arrived: Mapping[int, Tensor], wanted: set[int]) -> None:
        """`wanted` are the positions of the tensor arguments that got a gradient."""
        self._forward = forward
        self._arrived = list(arrived)
        self._all_slots = forward.template.slots
        self._slots = sorted({self._all_slots[at] for at in wanted})
        self.inputs = [*forward.inputs, *map(Copy, arrived.values())]

    def run(self, inputs: Sequence[Copy], way: Way = Way.SAME) -> list[Copy | None]:
        forward, count = self._forward, len(self._forward.inputs)
        with attempt(f"its backward cannot run {way.value}"):
            given = forward.uploaded(inputs[:count], way, as_parameters=True)
            plain = forward.uploaded(inputs[:count], way, as_parameters=False)
            arriving = tuple(_upload(copy.stored, way) for copy in inputs[count:])

            def outputs(*variables: Any) -> tuple[Any, ...]:
                for slot, variable in zip(self._slots, variables, strict=True):
                    given[slot] = variable
                found = forward.outputs(forward.call_with(given, way), given)
                return tuple(found[at] for at in self._arrived)

            differentiate = mindspore.ops.GradOperation(get_all=True, sens_param=True)
            try:
                gradients = differentiate(outputs)(*(plain[at] for at in self._slots), arriving)
                runtime.wait_for_our_own()
            except BaseException:
                runtime.forget_graph()
                raise
        found = dict(zip(self._slots, copies_of(gradients), strict=True))
        return [found.pop(slot, None) for slot in self._all_slots]


class HostTensors:
    """Implements `adapter.Tensors` with NumPy."""

    def computing(self) -> AbstractContextManager[object]:
        return numpy.errstate(all="ignore")

    def format(self, tensor: Copy) -> str:
        return REAL_PARTS.get(tensor.stored.dtype, tensor.stored.dtype)

    def values(self, tensor: Copy, beside: Copy) -> Array:
        narrow = self.format(beside) in (*adapter.HALVES, "float32")
        return _real(tensor).astype("float32" if narrow else "float64")

    def where(self, condition: Any, chosen: Any, other: Any) -> Array:
        return numpy.where(condition, chosen, other)

    def identical(self, one: Copy, other: Copy) -> bool:
        if one.dtype != other.dtype:
            return not one.stored.data
        first, second = _real(one), _real(other)
        return bool(((first == second) | (first != first) & (second != second)).all())

    def scaled(self, tensor: Copy, factor: float, seed: int | None = None) -> Copy:
        parts = _real(tensor)
        chosen = self._movable(tensor)
        if seed is not None:
            coins = numpy.random.default_rng(seed).random(parts.size) < 0.5
            coins[:1] = True
            chosen = chosen & coins.reshape(parts.shape)
        return _like(tensor, numpy.where(chosen, parts.astype("float64") * factor, parts))

    def flipped(self, tensor: Copy) -> Copy:
        parts = _real(tensor)
        lowest = 1 << 16 if self.format(tensor) == "bfloat16" else 1
        bits = parts.reshape(-1).view(f"u{parts.itemsize}")
        changed = (bits ^ bits.dtype.type(lowest)).view(parts.dtype).reshape(parts.shape)
        return _like(tensor, numpy.where(self._movable(tensor), changed, parts))

    def swapped(self, tensor: Copy) -> Copy:
        before = values.to_array(tensor.stored)
        after = before.copy()
        if before.size > 1:
            depth = min(before.ndim, 2)
            first, last = (0,) * depth, (-1,) * depth
            after[first], after[last] = before[last], before[first]
        return Copy(values.from_array(after, tensor.stored.dtype))

    def _movable(self, tensor: Copy) -> Array:
        size = abs(_real(tensor))
        info = numpy.finfo(size.dtype)
        return (size > info.tiny) & (size < info.max / 2.02) & (size != 1)


def _real(tensor: Copy) -> Array:
    array = values.to_array(tensor.stored)
    return numpy.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def _like(tensor: Copy, parts: Array) -> Copy:
    dtype = tensor.stored.dtype
    array = parts[..., 0] + 1j * parts[..., 1] if dtype in REAL_PARTS else parts
    return Copy(values.from_array(array, dtype))


def copies_of(tensors: Sequence[Any]) -> list[Copy]:
    try:
        return [Copy(values.read(tensor)) for tensor in tensors]
    except Unreadable:
        raise NotChecked("one of its tensors cannot be read") from None


def _tensors(value: object) -> list[Any]:
    return [leaf for leaf in leaves(value) if values.is_tensor(leaf)]


def _as(copy: Copy, dtype: str) -> Copy:
    floats = "float" in copy.stored.dtype
    return Copy(values.from_array(values.to_array(copy.stored), dtype)) if floats else copy


def _dtype_in(dtype: Any, way: Way) -> Any:
    name = WIDER_DTYPES.get(way, {}).get(str(dtype).lower())
    return values.dtype_named(name) if name else dtype


def _cast(tensor: Any, dtype: Any) -> Any:
    return tensor if tensor.dtype == dtype else mindspore.ops.cast(tensor, dtype)


def _upload(tensor: Tensor, way: Way) -> Any:
    if dtype := WIDER_DTYPES.get(way, {}).get(tensor.dtype):
        tensor = values.from_array(values.to_array(tensor), dtype)
    return values.to_mindspore(tensor)


def _require_repeatable(call: ApiCall, given: Sequence[Any], named: bool) -> None:
    if call.api.kind.collective:
        raise NotChecked(adapter.COLLECTIVE)
    if _draws(call):
        raise NotChecked(adapter.RANDOM)
    if call.api.name.startswith(("Primitive.Custom", "Primitive.Py")) and not named:
        raise NotChecked("the job's own operator may have side effects; name it in list")
    if any(callable(value) and not values.is_dtype(value) for value in given):
        raise NotChecked(adapter.CALLS_BACK)
    plain = (bool, int, float, complex, str, slice, type(None), type(...))
    if not all(isinstance(v, plain) or values.is_tensor(v) or values.is_dtype(v) for v in given):
        raise NotChecked("it has an argument that cannot be copied")


def _draws(call: ApiCall) -> bool:
    code = getattr(call.function, "__code__", None)
    words = (*code.co_names, *code.co_varnames) if code else ()
    keywords = call.keywords
    chances = [keywords[key] for key in _CHANCES if isinstance(keywords.get(key), float)]
    return bool(
        _DRAWS.search(catalog.plain_name(call.api.name))
        or _SEEDS.search(" ".join((*words, *keywords)))
        or any(0 < chance < 1 for chance in chances)
    )
