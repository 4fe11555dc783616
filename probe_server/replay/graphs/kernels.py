"""The nodes that compute. Each is bound by the template that a call of its own would have.

So it has the same allow-list, references, plugins and habits. The template is shown empty tensors,
whose second dimension numbers them, since no value is known until the graph runs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from probe_proto.call import Call, Symbol, Tensor, map_leaves
from probe_proto.graph import MASK
from probe_proto.torch_operators import is_random
from probe_proto.torch_values import dtype_name
from probe_server.replay import formats, habits, non_aten, permitted
from probe_server.replay.codes import Quantised
from probe_server.replay.graphs import kernel_replays, primitives
from probe_server.replay.graphs.steps import RANDOM, Runnable, Step, Value, Variant
from probe_server.replay.replay import Output, Replay
from probe_server.replay.rule import Accumulation, Law
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import GapError, NotJudged

# Of equal values these may pick any. Their last result is the index.
_CHOOSERS = frozenset({
    "max", "min", "median", "nanmedian", "kthvalue", "mode", "cummax", "cummin", "argmax", "argmin",
    "sort", "topk", "argsort", "max_pool2d_with_indices", "max_pool3d_with_indices",
    "adaptive_max_pool2d", "adaptive_max_pool3d", "_low_memory_max_pool_with_offsets",
})  # fmt: skip
_FAR = 1e30


@dataclass(eq=False, kw_only=True)
class Kernel(Step):
    """A step that computes, by one replay of a node's call."""

    call: Call
    replay: Replay
    # Running it shows whether the chip may compute it in another form, and any warning of that.
    has_habit: bool = False
    warning: str = ""
    accumulation: Accumulation | None = None  # That too is known once it has run.

    @cached_property
    def is_exact(self) -> bool:
        return self.replay.rule.exact(self.replay.arguments)

    @cached_property
    def chooses(self) -> bool:
        name = self.replay.name  # Some overloads give only the values.
        return name in _CHOOSERS and (name.startswith("arg") or len(self.results) > 1)

    def is_idle(self, value: Value) -> bool:
        """Tell whether a result holds nothing to judge, though the server has a value for it."""
        return not self.replay.is_wanted(self.results.index(value))

    def runnable(self, arguments: Arguments, variant: Variant) -> Runnable:
        observed = self._observed(arguments, variant)
        given = replace(self.replay, arguments=arguments, outputs=list(map(Output, observed)))
        readings = habits.readings(self.call, given)
        self.has_habit, self.warning = len(readings) > 1, readings[-1].warning
        replay = readings[-1 if variant.habitual else 0].replay
        rule, arguments, forms = replay.rule, replay.arguments, {}
        if rule.prepare or rule.accumulation or rule.quantised:
            own, arguments = self._prepared(replay, observed)
            self.accumulation = rule.accumulation(own) if rule.accumulation else None
            forms = dict(rule.quantised(own)) if rule.quantised else {}
        run = partial(self._run, replay, forms)
        if variant.choice and self.chooses and not arguments.get("stable"):
            return partial(_among_ties, run, variant.choice), arguments
        if variant.choice and replay.rule.invariant and not self.chooses:
            return partial(_without_free_elements, run, replay), arguments
        return run, arguments

    def _run(self, replay: Replay, forms: dict[int, Quantised], arguments: Arguments) -> list[Any]:
        results = replay.evaluate(arguments)
        for at, (result, value) in enumerate(zip(results, self.results, strict=True)):
            if isinstance(result, Law) and value.dtype is not torch.bool:
                raise NotJudged(RANDOM)
            if at in forms and result is not None:
                results[at] = _quantised(forms[at], result, value.dtype)
            elif value.dtype is None and result is not None:
                results[at] = None if result.dim() else result.item()
        return results

    def _observed(self, arguments: Arguments, variant: Variant) -> list[Any]:
        observed: list[Any] = [value.stored for value in self.results]
        name = self.replay.name
        if name.startswith("_scaled_dot_product") and "backward" not in name and observed[1:]:
            # Its reference takes their shapes from these, and the rows that see no key.
            rows, width = arguments.query.shape[:-1], arguments.value.shape[-1]
            stand_ins = torch.tensor(_FAR if variant.choice else 0.0).expand(*rows, width)
            for at, stand_in in enumerate((stand_ins, torch.zeros(rows))):
                observed[at] = stand_in if observed[at] is None else observed[at]
        return observed

    def _prepared(self, replay: Replay, observed: list[Any]) -> tuple[Arguments, Arguments]:
        """Return them as a rule prepares them, in the device's dtypes, and then widened.

        Those that it leaves as they are keep the digits that those dtypes lack.
        """
        given = replay.arguments
        own = given.replaced(
            **{key: _narrowed(given[key], self.arguments.get(key)) for key in given}
        )
        try:
            prepared = replay.rule.prepare(own, observed) if replay.rule.prepare else own
        except (AttributeError, TypeError):
            if all(result is not None for result in observed):
                raise
            raise NotJudged("its reference needs results that the device did not store") from None
        kept = {key: given[key] for key in own if prepared.get(key, own) is own[key]}
        return prepared, prepared.replaced(**kept).mapped(formats.converted)


def _narrowed(value: Any, held: Any) -> Any:
    if isinstance(held, list):
        return list(map(_narrowed, value, held))
    is_widened = isinstance(held, Value) and held.is_inexact and torch.is_tensor(value)
    return value.to(held.dtype) if is_widened else value


def _quantised(form: Quantised, values: torch.Tensor, dtype: torch.dtype | None) -> Any:
    """A quantiser's reference gives its values before their rounding."""
    if form.code.per_element > 1 or form.code.dtype != dtype or values.isnan().any():
        raise NotJudged("its packed or unspecified results are judged only in a call of its own")
    return formats.converted(form.code.encode(form.nearest(values)))


def _among_ties(run: Any, seed: int, arguments: Arguments) -> list[Any]:
    values = arguments.self.double()
    draws = torch.rand(values.shape, generator=torch.Generator().manual_seed(seed)).double()
    parted = values + (values.abs().nan_to_num(0, 0) + 1e-200) * draws * 1e-12
    return [*run(arguments)[:-1], run(arguments.replaced(self=parted))[-1]]


def _without_free_elements(run: Any, replay: Replay, arguments: Arguments) -> list[Any]:
    """Spoil the elements that an invariant does not keep, since the device may differ there."""
    assert replay.rule.invariant is not None
    results: list[Any] = run(arguments)
    others = [_spoiled(r, r * 2 + 1) if torch.is_tensor(r) else r for r in results]
    kept, also_kept = (replay.rule.invariant(arguments, side) for side in (results, others))
    for at, (result, first, second) in enumerate(zip(results, kept, also_kept, strict=True)):
        if torch.is_tensor(result):
            free = torch.ones_like(result, dtype=torch.bool)
            if torch.is_tensor(first) and first.shape == result.shape:
                free = ~first.to(result.dtype).isclose(result) | (first == second)
                free &= others[at] != result
            results[at] = torch.where(free, _spoiled(result, torch.nan), result)
    return results


def _spoiled(result: torch.Tensor, fractions: Any) -> Any:
    return fractions if formats.holds_fractions(result) else result ^ True


def bind(
    call: Call, results: Sequence[Value], as_returned: Any
) -> Iterator[tuple[Call, Replay, Arguments, list[Value]]]:
    """Yield each replay of a call of `Value`s, its arguments, and what each of its outputs is.

    That is one of `results`, which are new, or an argument that it writes. `as_returned` holds
    them as the operator would return them. Raises NotJudged.
    """
    numbered: list[Value] = []

    def empty(leaf: Any) -> Any:
        if not isinstance(leaf, Value) or leaf.dtype is None:
            return leaf
        numbered.append(leaf)
        return Tensor(dtype_name(leaf.dtype), (0, len(numbered)), (1, 1), b"", len(numbered))

    def restored(leaf: Any) -> Any:
        is_numbered = torch.is_tensor(leaf) and leaf.shape[:1] == (0,) and leaf.dim() == 2
        return numbered[leaf.shape[1] - 1] if is_numbered else formats.converted(leaf)

    shown = replace(
        call,
        args=map_leaves(empty, call.args),
        kwargs={key: map_leaves(empty, value) for key, value in call.kwargs.items()},
        result=map_leaves(empty, as_returned),
    )
    unclaimed = iter(results)
    for replay in _replays(shown):
        outputs = [
            next(unclaimed, None) if output.before is None else restored(output.before)
            for output in replay.outputs
        ]
        if None in outputs:
            raise GapError("its results do not fit its schema")
        yield shown, replay, replay.arguments.mapped(restored), outputs  # type: ignore[misc]


def _replays(call: Call) -> Iterator[Replay]:
    name = ".".join(call.operator.split(".")[:2])
    if spec := primitives.SPECS.get(name):
        return non_aten.replays(call, spec)
    if name.startswith(primitives.RANDOM):
        raise NotJudged(RANDOM)
    if (
        name.startswith("aten.")
        and "dropout" not in name
        and call.operator != MASK
        and is_random(permitted.find(call.operator))
    ):
        raise NotJudged(RANDOM)
    return kernel_replays(call)


def as_cast(call: Call, dtype: torch.dtype) -> Call:
    """Return the copy that `Tensor.to` makes when it changes the dtype."""
    kwargs = {"dtype": Symbol("dtype", dtype_name(dtype))}
    return replace(call, operator="aten._to_copy.default", args=call.args[:1], kwargs=kwargs)
