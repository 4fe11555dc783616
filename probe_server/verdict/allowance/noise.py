"""Runs a float64 replay as an honest kernel might: with a rounding error in every step.

The operator is taken apart into arithmetic, sums and library functions, and each result is
disturbed by a random error of the size that its precision allows. How far the outputs then move
shows the call's conditioning, and the cancellation inside its formula.
"""

import inspect
import math
import random
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from probe_proto.call import leaves, map_leaves
from probe_proto.torch_operators import (
    base_name,
    is_foreach,
    is_pointwise,
    is_reduction,
    only_lays_out,
)
from probe_server.replay import formats, schemas, skip_reasons
from probe_server.replay.rule import Rule, Step, Sum, scalar_rounding
from probe_server.replay.rules import rule_for
from probe_server.replay.schemas import Arguments
from probe_server.verdict.allowance import summation
from probe_server.verdict.allowance.summation import Arithmetic, Array

# In units of float32 rounding. A step of our formula may be a few steps of the kernel's.
_STEP_UNITS = 4.0
# Vendors state 1 to 4 ULP, which is 2 to 8 units, for their elementary functions.
_FUNCTION_UNITS = 8.0
_TABLE_SIZE = (1 << 18) + 3


@cache
def _table() -> Array:
    """Errors of variance 1. Cutting them from one table is faster than drawing, and repeatable."""
    generator = torch.Generator().manual_seed(0)
    uniform = torch.rand(_TABLE_SIZE, generator=generator, dtype=torch.float64)
    return np.tile((2 * uniform.numpy() - 1) * 3**0.5, 2)


@cache
def _factors(unit: float) -> Array:
    return _table() * unit + 1


class RoundingNoise(TorchDispatchMode):
    """A mode that disturbs each step, in the trials of `Deviations`. Trial 0 is undisturbed.

    Modes of different `seed` draw different errors in the same trial.
    """

    def __init__(self, arithmetic: Arithmetic, take_apart: bool = True, seed: int = 0) -> None:
        TorchDispatchMode.__init__(self)
        self._seed, self._width = seed << 16, 1.0
        self._arithmetic = arithmetic
        self._take_apart = take_apart
        self._format = formats.number_format(arithmetic.working_dtype)
        self._fine = _STEP_UNITS * arithmetic.accumulator
        self._step = max(self._fine, arithmetic.working)
        self._open: set[Any] = set()
        self._sum_deviations: dict[int, Any] = {}  # The trials differ too little to redo these.
        self._random = random.Random(0)
        self._trial = self._sums_seen = 0
        self.met_linear_operator = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """The server compiles nothing, and shielding this mode would import the compiler."""
        return False

    def trial(
        self, number: int, run: Callable[[Arguments], Any], arguments: Arguments, width: float = 1.0
    ) -> Any:
        """Run with the errors of trial `number`, each multiplied by `width`."""
        self._trial, self._sums_seen, self._width = number, 0, width
        self._random.seed(self._seed + number)
        rounded = partial(self._scalar, dtype=torch.float32)
        arguments, previous = arguments.mapped(rounded), scalar_rounding.set(rounded)
        try:
            with self, np.errstate(all="ignore"):
                return run(arguments)
        finally:
            scalar_rounding.reset(previous)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (rule := _rule_if_computing(func)) is None:
            return func(*args, **kwargs)
        arguments = schemas.bind(func, args, kwargs)
        if rule.exact(arguments):
            return func(*args, **kwargs)
        if (functional := schemas.functional_form(func)) is None:
            return self._compute(func, arguments)
        targets = [arguments[key] for key in schemas.written(func)]
        results = leaves(self._compute(functional, arguments))
        for target, result in zip(leaves(targets), results, strict=True):
            if target.shape != result.shape:
                target.resize_(result.shape)
            target.copy_(result)
        return (
            (targets[0] if len(targets) == 1 else tuple(targets)) if func._schema.returns else None
        )

    def _compute(self, func: Any, arguments: Arguments) -> Any:
        rule = rule_for(base_name(func))
        step = rule.step
        if func.namespace == "aten":
            if step in (Step.ADDITION, Step.ARITHMETIC) and not arguments.get("rounding_mode"):
                return self._arithmetic_step(func, step, arguments)
            if step in (Step.SUM, Step.MEAN) and formats.holds_fractions(arguments.self):
                return self._reduction(func, step, arguments)
            if step is Step.NORM and self._is_long_norm(arguments):
                return self._long_norm(func, arguments)
            if rule.sum and arguments.get("reduce") in (None, "add"):
                return self._linear(func, rule.sum, arguments)
        if _takes_whole_numbers(func, arguments):  # Such as a mask. Nothing in it is rounded.
            result = schemas.invoke(func, arguments)
            if not any(map(formats.holds_fractions, leaves(result))):
                return result
        if self._take_apart and step is not Step.FUNCTION and func not in self._open:
            parts = self._in_parts(func, arguments)
            if parts is not NotImplemented:
                return parts
        return self._opaque(func, arguments)

    def _in_parts(self, func: Any, arguments: Arguments) -> Any:
        args, kwargs = schemas.spread(func, arguments)
        self._open.add(func)
        try:
            with self:
                if func in decomposition_table and func.namespace == "aten":
                    return _decomposition(func, arguments)(*args, **kwargs)
                if func.namespace == "prims" or is_foreach(func):
                    return func._op_dk(schemas.key_of_parts(func), *args, **kwargs)
                return func.decompose(*args, **kwargs)
        except Exception as error:
            if skip_reasons.is_out_of_memory(error):
                raise
            if not isinstance(error, NotImplementedError):  # Many cover only some of the cases.
                skip_reasons.log_first(
                    error, f"The decomposition of {func} failed, and is not used"
                )
            return NotImplemented
        finally:
            self._open.remove(func)

    def _arithmetic_step(self, func: Any, step: Step, arguments: Arguments) -> Any:
        arguments = arguments.mapped(self._operand)
        result = schemas.invoke(func, arguments)
        if not self._trial or not formats.holds_fractions(result):
            return result
        if step is Step.ADDITION:
            # A kernel may multiply out a bracket, and so round the terms apart.
            unit = self._fine + (0 if arguments.alpha in (1, -1) else self._step)
            first, second = (_size(arguments[key]) for key in ("self", "other"))
            deviation = first * self._fine + second * (abs(arguments.alpha) * unit)
            result = self._shifted(result, deviation)
        return self._rounded(result, self._step, in_place=True)

    def _reduction(self, func: Any, step: Step, arguments: Arguments) -> Any:
        result, terms = schemas.invoke(func, arguments), arguments.self
        if not formats.holds_fractions(result) or not terms.numel() or not terms.dim():
            return result

        def deviation() -> torch.Tensor:
            dims = [dim % terms.dim() for dim in arguments.get("dim") or range(terms.dim())]
            kept = terms.dim() - len(dims)
            rows = terms.movedim(sorted(dims), tuple(range(kept, terms.dim()))).flatten(kept)
            total = summation.of_reduction(rows, self._arithmetic).reshape(result.shape)
            return total / rows.shape[-1] if step is Step.MEAN else total

        return self._summed(result, self._remembered(deviation))

    def _is_long_norm(self, arguments: Arguments) -> bool:
        whole = arguments.ord == 2 and not arguments.dim and arguments.self.is_floating_point()
        long = arguments.self.numel() > summation.LONGEST_CHAIN
        return bool(whole and long and self._arithmetic.accumulator == formats.SINGLE_UNIT)

    def _long_norm(self, func: Any, arguments: Arguments) -> Any:
        """The roundings of so many squares cancel, so a trial need not make a copy of them."""
        chains = arguments.self.reshape(-1).split(summation.LONGEST_CHAIN)
        deviation = self._remembered(
            lambda: summation.of_chains((c.square() for c in chains), formats.SINGLE_UNIT)
        )
        total = self._summed(schemas.invoke(func, arguments).square(), deviation)
        return self._rounded(total.sqrt(), self._step)

    def _linear(self, func: Any, kind: Sum, arguments: Arguments) -> Any:
        result, self.met_linear_operator = schemas.invoke(func, arguments), True

        def derive() -> list[torch.Tensor | None]:
            run, results = partial(schemas.invoke, func), list(leaves(result))
            found = summation.of_linear(run, arguments, results, kind, self._arithmetic)
            return [terms.deviation() if terms else None for terms in found]

        deviations = iter(self._remembered(derive))
        return map_leaves(lambda leaf: self._summed(leaf, next(deviations)), result)

    def _summed(self, result: Any, deviation: Any) -> Any:
        shifted = self._shifted(result, deviation)
        return self._rounded(shifted, self._step, in_place=shifted is not result)

    def _opaque(self, func: Any, arguments: Arguments) -> Any:
        """Assume only that it is stable: its result is right for inputs that are nearly right."""
        accumulator, written = self._arithmetic.accumulator, schemas.written(func)
        namesakes = _namesakes(func)
        if any(map(is_pointwise, namesakes)):
            inward, outward, overall = self._fine, _FUNCTION_UNITS * accumulator, 0.0
        elif any(map(is_reduction, namesakes)):
            outward = (_FUNCTION_UNITS + _reduced_length(arguments) ** 0.5) * accumulator
            inward, overall = max(outward, self._step), 0.0
        else:  # Solvers and transforms take many steps, and are accurate only as a whole.
            fine = (_FUNCTION_UNITS + _longest_extent(arguments) ** 0.5) * accumulator
            inward = outward = overall = max(fine, 2 * self._step)

        def disturb(leaf: Any) -> Any:
            is_tensor = isinstance(leaf, torch.Tensor)
            return self._rounded(leaf, inward) if is_tensor else self._operand(leaf)

        def finish(leaf: Any) -> Any:
            if overall and formats.holds_fractions(leaf) and leaf.numel():
                typical = leaf.abs().nan_to_num(0, 0, 0).square().mean().sqrt()
                leaf = self._shifted(leaf, typical * overall)
            return self._rounded(leaf, max(outward, self._step))

        # A negative base has a power only for an exponent that is exactly whole.
        kept = {key: arguments[key] for key in (*written, "exponent") if key in arguments}
        targets = [t for t in leaves([arguments[key] for key in written]) if t is not None]
        for target in targets:
            target.copy_(disturb(target))
        result = schemas.invoke(func, arguments.mapped(disturb).replaced(**kept))
        for target in targets:
            target.copy_(finish(target))
        return result if any(schemas.aliased_results(func)) else map_leaves(finish, result)

    def _remembered(self, compute: Callable[[], Any]) -> Any:
        self._sums_seen += 1
        if self._sums_seen not in self._sum_deviations:
            self._sum_deviations[self._sums_seen] = compute()
        return self._sum_deviations[self._sums_seen]

    def _operand(self, leaf: Any) -> Any:
        """Kernels may round a scalar or an integer to the working dtype before they use it."""
        if not isinstance(leaf, torch.Tensor):
            return self._scalar(leaf, self._arithmetic.working_dtype)
        return self._rounded(leaf, self._step) if not leaf.dim() else leaf

    def _scalar(self, leaf: Any, dtype: torch.dtype) -> Any:
        if not isinstance(leaf, float) or not self._trial or not math.isfinite(leaf):
            return leaf
        if self._arithmetic.working < formats.SINGLE_UNIT:
            return leaf
        if formats.rounded_scalar(leaf, dtype) == leaf:
            return leaf
        return leaf * (1 + formats.number_format(dtype).unit * self._errors((), False).item())

    def _rounded(self, value: Any, unit: float, in_place: bool = False) -> Any:
        if not self._trial or not formats.holds_fractions(value):
            return value
        is_complex = value.is_complex()
        if unit == self._step and not is_complex:
            factors = self._slice_of(_factors(unit * self._width), value.shape)
        else:
            factors = self._errors(value.shape, is_complex) * unit + 1
        value, values = _combined(np.multiply, value, factors, in_place)
        sizes = np.abs(values)
        floor, small = self._format.floor, sizes < self._format.smallest_normal
        if not (count := np.count_nonzero(small)) or count == np.count_nonzero(sizes == 0):
            return value
        if self._trial % 2:  # Flushing to zero is not random, so every other trial really does it.
            values[sizes < floor] = 0
        else:
            errors = self._errors(value.shape, is_complex)
            values[small] += np.minimum(sizes[small], floor) * errors[small]
        return value

    def _shifted(self, value: Any, deviation: Any) -> Any:
        if not self._trial or deviation is None:
            return value
        if isinstance(deviation, torch.Tensor):
            deviation = deviation.numpy(force=True)
        shift = np.asarray(deviation * self._errors(value.shape, value.is_complex()))
        torch.from_numpy(shift).nan_to_num_(0, 0, 0)
        return _combined(np.add, value, shift, in_place=False)[0]

    def _errors(self, shape: Any, is_complex: bool) -> Array:
        if is_complex:
            return np.asarray(self._errors(shape, False) + 1j * self._errors(shape, False))
        errors = self._slice_of(_table(), shape)
        return errors if self._width == 1 else errors * self._width

    def _slice_of(self, table: Array, shape: Any) -> Array:
        start, size = self._random.randrange(_TABLE_SIZE), math.prod(shape)
        if size <= _TABLE_SIZE:
            return table[start : start + size].reshape(shape)
        return np.resize(table[start : start + _TABLE_SIZE], shape)


def _combined(
    function: np.ufunc, value: torch.Tensor, other: Array, in_place: bool
) -> tuple[torch.Tensor, Array]:
    """Return `function` of the two, widened and laid out like `value`, and a view of that."""
    wide = formats.converted(value).resolve_conj().resolve_neg()
    result = wide if in_place else torch.empty_like(wide)
    return result, function(wide.numpy(force=True), other, out=result.numpy(force=True))


def _takes_whole_numbers(func: Any, arguments: Arguments) -> bool:
    """Tell whether it reads tensors, none of which holds fractions, and writes to none."""
    tensors = arguments.tensors()
    has_fractions = any(map(formats.holds_fractions, tensors))
    return bool(tensors) and not has_fractions and not schemas.written(func)


@cache
def _rule_if_computing(func: Any) -> Rule | None:
    return None if only_lays_out(func) else rule_for(base_name(func))


def _decomposition(func: Any, arguments: Arguments) -> Any:
    """Return it without its slow wrappers where they have no type to promote, and no `out`."""
    is_wide = all(
        value.dtype is torch.float64 if torch.is_tensor(value) else isinstance(value, float | str)
        for value in arguments.values()
    )
    if is_wide and is_pointwise(func) and not schemas.written(func):
        return inspect.unwrap(decomposition_table[func])
    return decomposition_table[func]


def _size(term: Any) -> Any:
    if isinstance(term, torch.Tensor):
        wide = formats.converted(term) if formats.holds_fractions(term) else term.double()
        return np.abs(wide.numpy(force=True))
    return abs(term * 1.0)


@cache
def _namesakes(func: Any) -> list[Any]:
    """A primitive has no tags of its own, so it takes those of its namesake in ATen."""
    packet = getattr(torch.ops.aten, base_name(func), None)
    if func.namespace != "prims" or packet is None:
        return [func]
    return [getattr(packet, overload) for overload in packet.overloads()]


def _reduced_length(arguments: Arguments) -> int:
    terms, dims = arguments.tensors()[0], arguments.get("dim", arguments.get("dims"))
    if not terms.dim() or dims is None or dims == []:
        return terms.numel()
    return math.prod(terms.shape[dim] for dim in leaves(dims))


def _longest_extent(arguments: Arguments) -> float:
    """A guess at the length of an unknown operator's sums."""
    return float(max((max([t.numel() ** 0.5, *t.shape]) for t in arguments.tensors()), default=1))
