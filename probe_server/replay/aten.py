"""The template for ATen kernels."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import decomposition_table

from probe_proto.call import Call, leaves
from probe_proto.torch_operators import (
    base_name,
    is_foreach,
    is_pointwise,
    is_reduction,
    may_be_random,
)
from probe_proto.torch_values import to_torch
from probe_server.replay import formats, non_aten, npu, operands, permitted, schemas
from probe_server.replay.replay import Output, Replay
from probe_server.replay.rule import refusing
from probe_server.replay.rules import rule_for
from probe_server.replay.scaled import aten as scaled
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import GapError, NotJudged


def replays(call: Call) -> Iterator[Replay]:
    """Yield the call's one replay, or one for each slot of its lists. Raises NotJudged."""
    if spec := npu.find(call):  # An NPU's form of the operator, which the server's torch lacks.
        yield from non_aten.replays(call, spec)
        return
    if spec := scaled.SPECS.get(call.operator.removeprefix("aten.").partition(".")[0]):
        yield from scaled.replays(call, spec)
        return
    operator = permitted.resolve(call.operator)
    rule = rule_for(base_name(operator))
    if may_be_random(operator) and not rule.reference:
        rule = refusing("it is random, and its distribution is not known to the server")
    given = _bind(operator, call)
    results = _new_results(operator, call.result)
    written = [*schemas.written(operator)]
    written += [key for key in rule.undeclared_writes if given.get(key) and key not in written]
    # An input that shares memory with a written argument may rightly change with it.
    free = operands.storages(given, [*written, *rule.scratch])
    for part, own_results in _slots(given, results) if rule.per_slot else [(given, results)]:
        arguments = operands.values(part)
        if "pin_memory" in arguments:
            arguments["pin_memory"] = None
        outputs = operands.results(own_results) + operands.written(part, arguments, written)
        yield Replay(
            name=base_name(operator),
            rule=rule,
            kernel=partial(_run, operator, written),
            arguments=arguments,
            outputs=outputs,
            working_dtype=_working_dtype(operator, arguments, outputs),
            precision=call.precision,
            elementwise=rule.elementwise or _is_pointwise(operator),
            overwritten=operands.overwritten(part, arguments, free) if call.writes else [],
        )


def _bind(operator: Any, call: Call) -> Arguments:
    """Bind by the job's own schema, since the two sides may run different releases of torch."""
    schema, names = _signature(operator)
    theirs = names
    if call.schema and call.schema != schema:
        theirs = [parameter.name for parameter in torch._C.parse_schema(call.schema).arguments]
    if len(call.args) > len(theirs):
        raise GapError("the call has more arguments than its schema")
    given = operands.named(call, theirs)
    if unknown := given.keys() - names:
        raise GapError(f"the server's torch does not know its argument {min(unknown)}")
    return schemas.bind(operator, (), given)


@cache
def _signature(operator: Any) -> tuple[str, list[str]]:
    """Return the text of the server's schema, and its arguments' names."""
    return str(operator._schema), [parameter.name for parameter in operator._schema.arguments]


def _new_results(operator: Any, result: Any) -> list[Any]:
    """Leave out results that are written arguments: those are judged where they were to land."""
    aliased = schemas.aliased_results(operator)
    results = [result] if len(aliased) == 1 else list(result or ())
    pairs = zip(aliased, results, strict=False)
    return [leaf for is_alias, value in pairs if not is_alias for leaf in leaves(value)]


def _slots(given: Arguments, results: list[Any]) -> Iterator[tuple[Arguments, list[Any]]]:
    for slot in range(max(len(value) for value in given.values() if isinstance(value, list))):
        part = Arguments({key: _slot(key, value, slot) for key, value in given.items()})
        yield part, results[slot : slot + 1]


def _slot(key: str, value: Any, slot: int) -> Any:
    if key == "scalars" and isinstance(value, operands.Operand):
        return to_torch(value.before)[slot : slot + 1]
    return value[slot : slot + 1] if isinstance(value, list) else value


@cache
def _is_pointwise(operator: Any) -> bool:
    """`equal` has the tag too, though it gives one answer for all the elements."""
    return is_pointwise(operator) and torch.Tag.data_dependent_output not in operator.tags


def _widens(operator: Any, arguments: Arguments) -> bool:
    return "out_dtype" in arguments and rule_for(base_name(operator)).widens


def _working_dtype(operator: Any, arguments: Arguments, outputs: list[Output]) -> torch.dtype:
    """Where type promotion applies, a kernel computes as finely as its results."""
    tensors = [output.actual for output in outputs if output.actual is not None]
    if _widens(operator, arguments):
        return formats.coarsest(tensors)
    promotes = (
        is_pointwise(operator)
        or is_reduction(operator)
        or is_foreach(operator)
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
    arguments = arguments.cloned(written)
    results = _new_results(operator, _invoke(operator, arguments))
    return results + [t for t in leaves([arguments[key] for key in written]) if t is not None]


def _invoke(operator: Any, arguments: Arguments) -> Any:
    if _widens(operator, arguments):  # The CPU has no kernel for that.
        operator, dtype = operator.overloadpacket.default, arguments.out_dtype
        arguments = arguments.mapped_floats(lambda tensor: tensor.to(dtype))
    try:
        return schemas.invoke(operator, arguments)
    except NotImplementedError:  # No kernel for the CPU, or none for float64.
        if operator not in decomposition_table:
            raise NotJudged("the server has no float64 kernel or reference for it") from None
    args, kwargs = schemas.spread(operator, arguments)
    return decomposition_table[operator](*args, **kwargs)
