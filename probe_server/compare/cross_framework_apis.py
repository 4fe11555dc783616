"""Pairs the API calls, and their rows, that two frameworks order and spell differently.

They need not make the same calls, and one that looks alike may play another part: a product whose
factor is scaled before it in one, and after it in the other. So values are the evidence.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from probe_server.compare import allowance, cross_framework_names
from probe_server.compare.mapping_files import ApiRule
from probe_server.compare.rows import RowPair, Side, plain_shape, statistics_distance, unit_roundoff
from probe_server.dumps.dump import Entry
from probe_server.dumps.elements import TensorRecord, tensors_in, walk
from probe_server.dumps.names import Name, operator_of

Sides = Mapping[str, Side]
# Statistics this near are evidence that two tensors play the same part. It is no verdict.
_NEAR, _NEAR_ROUNDOFFS = 1e-3, 8
# Beyond this, as in an optimizer's lists, rows go by position alone.
_MOST_SEARCHED = 64
_LEADING = (".input.0", ".output.0")
# How far from its place in the order a call's partner is looked for.
_REACH = 16
_TRIED = 4
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "pow")


class ApiCall(NamedTuple):
    """What pairing needs to know of one call."""

    name: Name
    inputs: list[TensorRecord]
    output: list[TensorRecord]  # Only the first, since each framework adds others of its own.
    numbers: list[float]  # Those that arithmetic is done with.
    transposes: bool

    @classmethod
    def of(cls, name: Name, entry: Entry) -> "ApiCall":
        given = [leaf for _, leaf in walk([entry.args or [], entry.kwargs])]
        is_arithmetic = cross_framework_names.operator(name.api) in _ARITHMETIC
        numbers = [float(v) for v in given if is_arithmetic and isinstance(v, int | float)]
        # These may transpose an operand inside, and msprobe does not say whether.
        transposes = name.kind == "Primitive" and name.api.endswith("MatMul")
        transposes &= any(entry.kwargs.get(f"transpose_{x}") is not False for x in "ab")
        return cls(name, tensors_in(given), tensors_in(entry.output or [])[:1], numbers, transposes)

    def shapes(self) -> Hashable:
        return tuple(sorted(map(plain_shape, self.inputs))), tuple(map(plain_shape, self.output))

    def key(self) -> Hashable:
        operator = cross_framework_names.operator(self.name.api)
        return operator, self.name.direction, self.transposes, self.shapes()


ApiPair = tuple[ApiCall, ApiCall]


def calls_by_rule(
    rule: ApiRule, ours: Iterable[ApiCall], theirs: Iterable[ApiCall], told: bool
) -> list[ApiPair]:
    """Pair the calls that a rule names. If the user has `told` it, their shapes may differ."""
    left, right = (
        [api for api in side if name in (api.name.operator, operator_of(api.name.call))]
        for side, name in zip((ours, theirs), rule.apis, strict=True)
    )
    agreeing, rest = _matched(left, right, (lambda _: None) if told else ApiCall.shapes)
    return agreeing + rest


def renamed(
    name: str, others: Sequence[str], ours: Iterable[ApiCall], theirs: Iterable[ApiCall]
) -> list[ApiPair]:
    """Pair the API `name` with one of `others`, as the layer mapping says."""
    left = [api for api in ours if api.name.api == name]
    agreeing, rest = _matched(left, _called(others, list(theirs)), lambda api: api.name.direction)
    return agreeing + rest


def by_evidence(ours: list[ApiCall], theirs: list[ApiCall], ends_alike: bool) -> Iterator[ApiPair]:
    """Pair calls by their values. If the layer `ends_alike`, nothing in it went wrong."""
    agreeing, rest = _matched(ours, theirs, ApiCall.key)
    yield from agreeing
    same_code = list(map(ApiCall.key, ours)) == list(map(ApiCall.key, theirs))
    # Masks and tables are made again and again, and agree long after the runs have parted.
    places, firsts = {api.name: at for at, api in enumerate(ours)}, dict[Hashable, int]()
    for one, _ in sorted(agreeing, key=lambda pair: places[pair[0].name]):
        firsts.setdefault(tuple(one.output), places[one.name])
    last_agreeing = max(firsts.values(), default=-1)
    for one, other in rest:
        same_inputs = _among(one.inputs, other.inputs) and one.numbers == other.numbers
        parted = places[one.name] > last_agreeing and not _among(one.output, other.output)
        if same_code or (not ends_alike and (same_inputs or parted)):
            yield one, other


def rows_by_rule(name: Name, rule: ApiRule | None, ours: Sides, theirs: Sides) -> dict[str, str]:
    """Pair rows by a rule's positions. In backward, the gradients of the outputs come in."""
    if rule is None:
        return {}
    parts = {"input": rule.args, "output": rule.outputs}
    if name.direction == "backward":
        parts = {"input": rule.outputs}
    told = {}
    for role, positions in parts.items():
        for left, right in positions:
            for suffix in ours:
                rest = suffix.removeprefix(f".{role}.{left}")
                if rest != suffix and rest[:1] in ("", ".") and f".{role}.{right}{rest}" in theirs:
                    told[suffix] = f".{role}.{right}{rest}"
    return told


def parameters(
    name: Name, ours: Sides, theirs: Sides, renamed: Callable[[str, Collection[str]], str | None]
) -> dict[str, str]:
    """Pair a layer's parameters, or their gradients, by their names."""
    prefix = "." if name.direction == "parameters_grad" else ".parameters."
    left, right = (
        [suffix.removeprefix(prefix) for suffix in side if suffix.startswith(prefix)]
        for side in (ours, theirs)
    )
    usual = {_usual(key): key for key in right}
    found = {k: renamed(k, right) or (k if k in right else usual.get(_usual(k))) for k in left}
    return {prefix + key: prefix + partner for key, partner in found.items() if partner}


def partners(
    name: Name, ours: Sides, theirs: Sides, told: Mapping[str, str], partial: bool
) -> dict[str, str]:
    """Pair two entries' rows. `partial` is for msprobe, whose backward may be any inner step."""
    pairs, taken = dict(told), set(told.values())

    def pair(fits: Callable[[str, Side, Side], bool], anywhere: bool = False) -> None:
        searched = anywhere and len(theirs) <= _MOST_SEARCHED
        for suffix, side in ours.items():
            for other in theirs if searched else theirs.keys() & {suffix}:
                free = suffix not in pairs and other not in taken
                if free and side.role == theirs[other].role and fits(suffix, side, theirs[other]):
                    pairs[suffix] = other
                    taken.add(other)

    kinds = allowance.families(name.api)
    forward, one_step = name.direction == "forward", "simple" in kinds and "product" not in kinds

    def by_shape(suffix: str, one: Side, other: Side) -> bool:
        doubtful = partial and not (forward or name.is_module or one_step) and one.role == "output"
        return not doubtful and _same_shape(one.value, other.value)

    def by_position(suffix: str, one: Side, other: Side) -> bool:
        tensors = [isinstance(side.value, TensorRecord) for side in (one, other)]
        return forward and suffix in _LEADING if all(tensors) else not (any(tensors) and forward)

    if name.direction == "parameters_grad":
        return pairs
    if forward:  # A result in the wrong place is a difference.
        pair(lambda suffix, one, other: name.is_module and suffix == _LEADING[1])
    for anywhere in (False, True):
        pair(lambda _, one, other: alike(one.value, other.value), anywhere)
    if told and not name.is_module:  # A rule's list of positions is complete.
        roles = {ours[suffix].role for suffix in told}
        ours = {suffix: side for suffix, side in ours.items() if side.role not in roles}
    pair(by_shape)
    if not name.is_module:
        pair(lambda suffix, one, other: one.role == "input" and by_shape(suffix, one, other), True)
    pair(by_position)
    return pairs


def skip_reason(row: RowPair) -> str:
    """Return why a row of two paired entries is not judged, or nothing if it is."""
    if row.target is None or row.bench is None:
        is_parameter = row.side.role == "parameter" or ".parameters_grad" in row.side.name
        is_buffer = _usual(row.side.name.rpartition(".")[2]) in cross_framework_names.BUFFERS
        if is_parameter and not is_buffer:
            return ""
        return "the other model's call has no such value"
    values = row.target.value, row.bench.value
    if row.records or values[0] == values[1] or row.side.role == "parameter":
        return ""
    if any(isinstance(value, TensorRecord) for value in values):
        return "only one run has this tensor or needed this gradient"
    return "the frameworks spell such values differently; what follows from it is compared"


def alike(one: object, other: object) -> bool:
    if not _same_shape(one, other):
        return False
    assert isinstance(one, TensorRecord) and isinstance(other, TensorRecord)
    if (found := statistics_distance(one, other, coarse=True)) is None:
        return False
    roundoff = unit_roundoff(one, other)
    share = max(_NEAR, _NEAR_ROUNDOFFS * roundoff) if roundoff else 0.0
    return found.peak <= share * found.top and found.rms <= share * found.size


def _usual(parameter: str) -> str:
    return cross_framework_names.PARAMETERS.get(parameter, parameter)


def _same_shape(one: object, other: object) -> bool:
    tensors = isinstance(one, TensorRecord) and isinstance(other, TensorRecord)
    return tensors and plain_shape(one) == plain_shape(other)  # type: ignore[arg-type]


def _matched(
    ours: list[ApiCall], theirs: list[ApiCall], key: Callable[[ApiCall], Hashable]
) -> tuple[list[ApiPair], list[ApiPair]]:
    """Return the pairs whose values agree, and the rest in order where as many are left of each."""
    groups: dict[Hashable, tuple[list[ApiCall], list[ApiCall]]] = defaultdict(lambda: ([], []))
    for side, apis in enumerate((ours, theirs)):
        for api in apis:
            groups[key(api)][side].append(api)
    agreeing: list[ApiPair] = []
    rest: list[ApiPair] = []
    for left, right in groups.values():
        open_, alone, last = dict(enumerate(right)), [], -1
        for one in left:
            near = (at for at in range(last - _REACH, last + _REACH + 1) if at in open_)
            likeliest = sorted((_apart(one, open_[at]), at) for at in near)[:_TRIED]
            if (found := next((at for _, at in likeliest if _agree(one, open_[at])), None)) is None:
                alone.append(one)
                last += len(left) == len(right)
            else:
                agreeing.append((one, open_.pop(last := found)))
        if len(alone) == len(open_):
            rest += zip(alone, open_.values(), strict=True)
    return agreeing, rest


def _apart(one: ApiCall, other: ApiCall) -> float:
    """In 16 bits the calls of neighbouring layers may agree too, so the nearest comes first."""
    pairs = zip(one.output, other.output, strict=False)
    gaps = [
        abs(a - b)
        for ours, theirs in pairs
        for a, b in ((ours.max, theirs.max), (ours.min, theirs.min), (ours.mean, theirs.mean))
        if a is not None and b is not None
    ]
    return sum(filter(math.isfinite, gaps))


def _agree(one: ApiCall, other: ApiCall) -> bool:
    return _among(one.output, other.output) and _among(one.inputs, other.inputs)


def _among(ours: Sequence[TensorRecord], theirs: Sequence[TensorRecord]) -> bool:
    """Of a long list, as an optimizer passes, only the start is looked at."""
    return all(any(alike(one, other) for other in theirs[: 2 * _REACH]) for one in ours[:_REACH])


def _called(names: Sequence[str], apis: list[ApiCall]) -> list[ApiCall]:
    """Where no call has one of the very names, `__add__` is also `add`."""
    operators = set(map(cross_framework_names.operator, names))
    return [api for api in apis if api.name.api in names] or [
        api for api in apis if cross_framework_names.operator(api.name.api) in operators
    ]
