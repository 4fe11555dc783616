"""The template for ATen kernels."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch._decomp import decomposition_table

from probe_proto.call import Call, leaves, map_leaves
from probe_proto.torch_values import to_torch
from probe_server.replay import formats, operands, permitted, schemas
from probe_server.replay.failure import NotJudged, failed
from probe_server.replay.replay import Output, Replay
from probe_server.replay.rule import refusing
from probe_server.replay.rules import rule_for
from probe_server.replay.schemas import Arguments

# Batch norms update these although their schemas do not say so.
_RUNNING_STATISTICS = ("running_mean", "running_var")
# Scratch memory that forward hands to backward, which may use it up.
_SCRATCH = ("workspace", "reserve", "reserveSpace")
# Their `dtype` overloads multiply narrow factors into a wider result.
_WIDENING_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
_FUSED_OPTIMIZERS = ("_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad")


def replays(call: Call) -> Iterator[Replay]:
    operator = permitted.resolve(call.operator)
    name = schemas.base_name(operator)
    given = _bind(operator, call)
    results = _new_results(operator, call.result)
    written = [*schemas.written(operator)]
    if "batch_norm" in name and "backward" not in name:
        written += [key for key in _RUNNING_STATISTICS if given.get(key) and key not in written]
    # An input that shares memory with a written argument may rightly change with it.
    free = operands.storages(given, [*written, *(key for key in _SCRATCH if key in given)])
    if name.startswith("_foreach_") or name in _FUSED_OPTIMIZERS:
        # One slot at a time, so that an optimizer's call needs no float64 copy of the whole model.
        slots = max(len(value) for value in given.values() if isinstance(value, list))
        for slot in range(slots):
            part = Arguments({key: _slot(key, value, slot) for key, value in given.items()})
            yield _replay(operator, call, part, results[slot : slot + 1], written, free)
    else:
        yield _replay(operator, call, given, results, written, free)


def _bind(operator: Any, call: Call) -> Arguments:
    """Bind by the job's own schema, since the two sides may run different releases of torch."""
    ours = theirs = operator._schema
    if call.schema and call.schema != str(ours):
        theirs = torch._C.parse_schema(call.schema)
    if len(call.args) > len(theirs.arguments):
        raise NotJudged(failed("the call has more arguments than its schema"))
    given = operands.named(call, [parameter.name for parameter in theirs.arguments])
    if unknown := given.keys() - {parameter.name for parameter in ours.arguments}:
        raise NotJudged(failed(f"the server's torch does not know its argument {min(unknown)}"))
    return schemas.bind(operator, (), given)


def _new_results(operator: Any, result: Any) -> list[Any]:
    """Leave out results that are written arguments: those are judged where they were to land."""
    returns = operator._schema.returns
    results = [result] if len(returns) == 1 else list(result or ())
    pairs = zip(returns, results, strict=False)
    return list(leaves([value for declared, value in pairs if declared.alias_info is None]))


def _slot(key: str, value: Any, slot: int) -> Any:
    if key == "scalars" and isinstance(value, operands.Operand):
        return to_torch(value.before)[slot : slot + 1]
    return value[slot : slot + 1] if isinstance(value, list) else value


def _replay(
    operator: Any,
    call: Call,
    given: Arguments,
    results: list[Any],
    written: list[str],
    free: set[int],
) -> Replay:
    name = schemas.base_name(operator)
    rule = rule_for(name)
    if torch.Tag.nondeterministic_seeded in operator.tags and not rule.reference:
        rule = refusing("it is random, and its distribution is not known to the server")
    arguments = operands.values(given)
    if "pin_memory" in arguments:
        arguments["pin_memory"] = None
    outputs = operands.results(results) + operands.written(given, arguments, written)
    return Replay(
        name=name,
        rule=rule,
        kernel=partial(_run, operator, written),
        arguments=arguments,
        outputs=outputs,
        working_dtype=_working_dtype(operator, arguments, outputs),
        precision=call.precision,
        elementwise=rule.elementwise or _is_pointwise(operator),
        overwritten=operands.overwritten(given, arguments, free),
    )


def _is_pointwise(operator: Any) -> bool:
    """`equal` has the tag too, though it gives one answer for all the elements."""
    return schemas.is_pointwise(operator) and torch.Tag.data_dependent_output not in operator.tags


def _widens(operator: Any, arguments: Arguments) -> bool:
    return "out_dtype" in arguments and schemas.base_name(operator) in _WIDENING_PRODUCTS


def _working_dtype(operator: Any, arguments: Arguments, outputs: list[Output]) -> torch.dtype:
    """Where type promotion applies, a kernel computes as finely as its results."""
    tensors = [output.actual for output in outputs if output.actual is not None]
    if _widens(operator, arguments):
        return formats.coarsest(tensors)
    promotes = (
        schemas.is_pointwise(operator)
        or schemas.is_reduction(operator)
        or schemas.base_name(operator).startswith("_foreach_")
        or "half_to_float" in arguments
        or arguments.get("dtype") is not None
    )
    if not promotes or schemas.destinations(operator):
        tensors += arguments.tensors()
    return formats.coarsest(tensors)


def _run(operator: Any, written: list[str], arguments: Arguments) -> list[Any]:
    """Return the new results and then the written arguments, leaving `arguments` as they are."""
    functional = schemas.functional_form(operator)
    if functional is not None and len(written) == len(schemas.written(operator)):
        results = list(leaves(_invoke(functional, arguments)))
        targets = leaves([arguments[key] for key in written])
        return [result.to(target.dtype) for result, target in zip(results, targets, strict=True)]
    arguments = arguments.replaced(**{key: map_leaves(_clone, arguments[key]) for key in written})
    results = _new_results(operator, _invoke(operator, arguments))
    return results + [t for t in leaves([arguments[key] for key in written]) if t is not None]


def _clone(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.clone()


def _invoke(operator: Any, arguments: Arguments) -> Any:
    if _widens(operator, arguments):  # The CPU has no kernel for that.
        operator, dtype = operator.overloadpacket.default, arguments.out_dtype
        arguments = arguments.mapped(lambda v: v.to(dtype) if formats.holds_fractions(v) else v)
    try:
        return schemas.invoke(operator, arguments)
    except NotImplementedError:  # No kernel for the CPU, or none for float64.
        if operator not in decomposition_table:
            raise NotJudged("the server has no float64 kernel or reference for it") from None
    args, kwargs = schemas.spread(operator, arguments)
    return decomposition_table[operator](*args, **kwargs)
