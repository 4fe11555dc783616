"""The template for operators that the server's torch does not have.

The schema that came with the call names the arguments and says which are written. It may be from
any release, so it may have more or fewer arguments and results than the reference knows.

torch_npu's build changes each schema that op-plugin declares: `self` becomes `input`, and several
`out` arguments become one list. A reference may be written for either form.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import torch

from probe_proto.call import Call, Tensor, leaves
from probe_proto.torch_operators import written_arguments
from probe_server.replay import formats, operands
from probe_server.replay.replay import Output, Replay
from probe_server.replay.rule import REQUIRED, Dtype, OperatorSpec, ignoring, refusing
from probe_server.replay.schemas import Arguments
from probe_server.replay.skip_reasons import GapError, NotJudged

_SYNONYMS = {"input": "self", "self": "input"}


@dataclass(frozen=True)
class _Schema:
    parameters: Mapping[str, Any]  # With their defaults.
    written: tuple[str, ...]
    results: tuple[str | None, ...]  # The written argument that each is, or None if it is new.


@dataclass(frozen=True)
class _Place:
    """A new result or a written argument, which may hold several outputs."""

    outputs: list[Output]
    result: int | None
    argument: str | None = None


@dataclass(frozen=True)
class Updated:
    """What a reference returns if its operator writes arguments that are not among its results."""

    arguments: Mapping[str, Any]
    results: Any = None


def shows_writes(call: Call) -> bool:
    """A call from a dump has no schema, and does not hold the arguments that it wrote."""
    return bool(call.schema)


def replays(call: Call, spec: OperatorSpec) -> Iterator[Replay]:
    own_names = {*call.kwargs, *(_parse(call.schema).parameters if call.schema else ())}
    call, schema = _restated(call, spec)
    given = _bind(call, schema, spec)
    values = operands.values(given)
    places, unknown = _places(call, schema, spec, given, values)
    outputs = [output for place in places for output in place.outputs]
    known = Arguments({k: v for k, v in values.items() if spec.variadic or k in spec.parameters})
    run = partial(_run, spec, len(schema.results), places)
    rule = replace(spec.rule, reference=run)
    if spec.on_demand:
        idle = [i for i, key in spec.on_demand.items() if not given[key].before.requires_grad]
        rule = replace(rule, unjudged=ignoring(*idle))
    free = operands.storages(given, [*schema.written, *rule.scratch, *spec.scratch(values)])
    replay = Replay(
        name=call.operator.split(".")[1],
        rule=rule,
        kernel=partial(_at_own_precision, spec, run, places),
        arguments=known,
        outputs=outputs,
        working_dtype=spec.working_dtype
        or formats.coarsest([*known.tensors(), *(output.actual for output in outputs)]),
        precision=call.precision,
        elementwise=rule.elementwise,
        dtypes="exact",
        overwritten=[
            (_SYNONYMS[key] if _SYNONYMS.get(key) in own_names - given.keys() else key, output)
            for key, output in operands.overwritten(given, values, free)
        ],
    )
    yield replay
    if any(o.actual is not None and o.actual.dim() and o.actual.numel() for o in unknown):
        reason = "it has a further output, which the reference does not know"
        yield replace(replay, rule=refusing(reason), outputs=unknown, overwritten=[])


def named_operands(call: Call, spec: OperatorSpec) -> Arguments:
    """Return the arguments that `call` gave, by the names that `spec` has for them."""
    call, schema = _restated(call, spec)
    return operands.named(call, list(schema.parameters))


def _restated(call: Call, spec: OperatorSpec) -> tuple[Call, _Schema]:
    """Return the call and its schema in the reference's terms. The tensors keep their order."""
    schema = _parse(call.schema) if call.schema else _assumed(call, spec)
    if call.operator.partition(".")[0].lower() != "npu":
        return call, schema
    for theirs, ours in _SYNONYMS.items():
        if ours in spec.parameters and theirs not in spec.parameters:
            call, schema = _renamed(call, schema, theirs, ours)
    return _with_outputs_apart(call, schema, spec)


def _renamed(call: Call, schema: _Schema, old: str, new: str) -> tuple[Call, _Schema]:
    def name(key: Any) -> Any:
        return new if key == old else key

    if new in call.kwargs or {old, new} <= schema.parameters.keys():
        return call, schema
    return replace(call, kwargs={name(key): v for key, v in call.kwargs.items()}), _Schema(
        {name(key): default for key, default in schema.parameters.items()},
        tuple(map(name, schema.written)),
        tuple(map(name, schema.results)),
    )


def _with_outputs_apart(call: Call, schema: _Schema, spec: OperatorSpec) -> tuple[Call, _Schema]:
    """Give each tensor of an `out` list a name, and make it the result in its position.

    A reference that reads them, as an optimizer's does, has them as its last parameters.
    """
    tensors = call.kwargs.get("out")
    if isinstance(tensors, Tensor) and not call.schema:
        tensors = [tensors]
    if not isinstance(tensors, list | tuple) or (call.schema and "out" not in schema.written):
        return call, schema
    if len(tensors) != len(schema.results):
        return call, schema
    if spec.variadic or "out" in spec.parameters:
        return call, replace(schema, written=("out",), results=("out",) * len(tensors))
    given = {*list(schema.parameters)[: len(call.args)], *call.kwargs}
    names = [key for key, v in spec.parameters.items() if v is REQUIRED and key not in given]
    if len(names) != len(tensors):
        names = [f"out[{at}]" for at in range(len(tensors))]
    kwargs: dict[str, Any] = {}
    for key, value in call.kwargs.items():
        kwargs.update(zip(names, tensors, strict=True) if key == "out" else [(key, value)])
    others = [key for key in schema.written if key != "out"]
    return replace(call, kwargs=kwargs), _Schema(schema.parameters, (*others, *names), (*names,))


@lru_cache(maxsize=1024)
def _parse(text: str) -> _Schema:
    try:
        schema = torch._C.parse_schema(text)
    except RuntimeError:
        raise GapError(f"the server's torch {torch.__version__} cannot read its schema") from None
    written = {
        p.name: p.alias_info.before_set if p.alias_info else set()
        for p in schema.arguments
        if p.name in written_arguments(schema)
    }

    def target(result: Any) -> str | None:
        aliases = result.alias_info.before_set if result.alias_info else set()
        return next((name for name, own in written.items() if own & aliases), None)

    return _Schema(
        {p.name: p.default_value if p.has_default_value() else REQUIRED for p in schema.arguments},
        tuple(written),
        tuple(target(result) for result in schema.returns),
    )


def _assumed(call: Call, spec: OperatorSpec) -> _Schema:
    """A whole API, or a call from a dump, comes without a schema."""
    several = isinstance(call.result, tuple | list) and len(spec.results or ()) > 1
    count = len(call.result) if several else 1  # type: ignore[arg-type]
    return _Schema(spec.parameters, (), (None,) * count)


def _bind(call: Call, schema: _Schema, spec: OperatorSpec) -> Arguments:
    if len(call.args) > len(schema.parameters):
        raise GapError("the call has more arguments than its schema")
    declared = {key: value for key, value in schema.parameters.items() if value is not REQUIRED}
    given = Arguments(
        {**spec.parameters, **declared, **operands.named(call, list(schema.parameters))}
    )
    for key in (*given, *schema.written):
        value = given.get(key, REQUIRED)
        if value is REQUIRED:
            raise GapError(f"the reference needs the argument `{key}`, which the call lacks")
        if key in spec.unsupported and not _is_default(value, spec.parameters[key]):
            raise NotJudged(f"the reference does not cover its argument `{key}`")
        known = spec.variadic or key in spec.parameters or key in schema.results
        if not known and not (key in declared and _is_default(value, declared[key])):
            raise GapError(f"the reference does not know its argument `{key}`")
    return given


def _is_default(value: Any, default: Any) -> bool:
    value = list(value) if isinstance(value, tuple) else value
    return bool(value == default or (default is None and value == []))


def _places(
    call: Call, schema: _Schema, spec: OperatorSpec, given: Arguments, values: Arguments
) -> tuple[list[_Place], list[Output]]:
    """Return where the outputs are, and those of a later release than the reference knows."""
    result: Any = call.result
    results = [result] if len(schema.results) == 1 else list(result or ())
    if len(results) != len(schema.results):
        raise GapError("the call has another number of results than its schema")
    places = [
        _Place(operands.results(value), position)
        for position, value in enumerate(results)
        if schema.results[position] is None
    ]
    for key in schema.written:
        position = schema.results.index(key) if schema.results.count(key) == 1 else None
        places.append(_Place(operands.written(given, values, [key]), position, key))
    count = max(len(results if spec.results is None else spec.results), 1)
    known = [place for place in places if (place.result or 0) < count]
    later = [place for place in places if (place.result or 0) >= count]
    return known, [output for place in later for output in place.outputs]


def _run(spec: OperatorSpec, count: int, places: list[_Place], arguments: Arguments) -> list[Any]:
    """Return a value for each output, leaving `arguments` as they are."""
    assert spec.rule.reference is not None
    if spec.results is None:
        arguments = arguments.cloned()
    returned = spec.rule.reference(arguments)
    if isinstance(returned, Updated):
        arguments, returned = arguments.replaced(**returned.arguments), returned.results
    results = _spread(returned, count if spec.results is None else len(spec.results))
    values: list[Any] = []
    for place in places:
        value = None if place.result is None else results[place.result]
        if value is None and place.argument:
            held = leaves(arguments.get(place.argument))
            value = [tensor for tensor in held if isinstance(tensor, torch.Tensor)] or None
        found = [None] * len(place.outputs) if value is None else list(leaves(value))
        if len(found) != len(place.outputs):
            raise GapError(f"it gave {len(place.outputs)} outputs, and the reference {len(found)}")
        returns_nothing = count == 1 and all(output.actual is None for output in place.outputs)
        if spec.results is None and returns_nothing and found and value is not None:
            raise GapError("it returned nothing, but the reference returns a value")
        values += found
    return values


def _spread(returned: Any, count: int) -> list[Any]:
    if count == 1:
        return [returned]
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    if returned is None:
        results = [None] * count
    if len(results) != count:
        raise GapError(f"it has {count} results, and the reference {len(results)}")
    return results


def _at_own_precision(
    spec: OperatorSpec, run: Any, places: list[_Place], arguments: Arguments
) -> list[Any]:
    """Stand in for a kernel: compute in float32, and give each output the dtype that is due."""
    dtypes: list[torch.dtype | None] = []
    for place in places:
        stated = None
        if spec.results is not None and place.argument is None and place.result is not None:
            stated = _dtype(spec.results[place.result], arguments)
        dtypes += [stated or getattr(output.actual, "dtype", None) for output in place.outputs]
    if not spec.rule.exact(arguments):
        arguments = arguments.mapped(lambda leaf: formats.converted(leaf, torch.float32))
    return [
        value.to(dtype) if dtype and formats.holds_fractions(value) else value
        for value, dtype in zip(run(arguments), dtypes, strict=True)
    ]


def _dtype(stated: Dtype, arguments: Arguments) -> torch.dtype | None:
    if isinstance(stated, str):
        dtype: torch.dtype = next(leaves(arguments[stated])).dtype
        return dtype
    return stated(arguments) if callable(stated) else stated
