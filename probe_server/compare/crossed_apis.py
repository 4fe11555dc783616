"""Pairs the API calls that two implementations make within one layer.

They need not make the same calls, and one that looks alike may play another part: a product whose
factor is scaled before it in one, and after it in the other. So values are the evidence.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from probe_server.compare import counterparts
from probe_server.compare.crossed_rows import alike
from probe_server.compare.name_mappings import ApiRule
from probe_server.compare.rows import plain_shape
from probe_server.dumps.dump import Entry
from probe_server.dumps.elements import TensorRecord, tensors_in, walk
from probe_server.dumps.names import Name, operator_of

# How far from its place in the order a call's partner is looked for.
_REACH = 16
_TRIED = 4
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "pow")


class Api(NamedTuple):
    name: Name
    inputs: list[TensorRecord]
    output: list[TensorRecord]  # Only the first, since each framework adds others of its own.
    numbers: list[float]  # Those that arithmetic is done with.
    transposes: bool

    @classmethod
    def of(cls, name: Name, entry: Entry) -> "Api":
        given = [leaf for _, leaf in walk([entry.args or [], entry.kwargs])]
        is_arithmetic = counterparts.operator(name.api) in _ARITHMETIC
        numbers = [float(v) for v in given if is_arithmetic and isinstance(v, int | float)]
        # These may transpose an operand inside, and msprobe does not say whether.
        transposes = name.kind == "Primitive" and name.api.endswith("MatMul")
        transposes &= any(entry.kwargs.get(f"transpose_{x}") is not False for x in "ab")
        return cls(name, tensors_in(given), tensors_in(entry.output or [])[:1], numbers, transposes)

    def shapes(self) -> Hashable:
        return tuple(sorted(map(plain_shape, self.inputs))), tuple(map(plain_shape, self.output))

    def key(self) -> Hashable:
        operator = counterparts.operator(self.name.api)
        return operator, self.name.direction, self.transposes, self.shapes()


Pair = tuple[Api, Api]


def by_rule(rule: ApiRule, ours: Iterable[Api], theirs: Iterable[Api], told: bool) -> list[Pair]:
    """The calls of a rule that the user has `told` need not have the same shapes."""
    left, right = (
        [api for api in side if name in (api.name.operator, operator_of(api.name.call))]
        for side, name in zip((ours, theirs), rule.apis, strict=True)
    )
    agreeing, rest = _matched(left, right, (lambda _: None) if told else Api.shapes)
    return agreeing + rest


def renamed(
    name: str, others: Sequence[str], ours: Iterable[Api], theirs: Iterable[Api]
) -> list[Pair]:
    """The layer mapping says that the bench has one of `others` where we have the API `name`."""
    left = [api for api in ours if api.name.api == name]
    agreeing, rest = _matched(left, _called(others, list(theirs)), lambda api: api.name.direction)
    return agreeing + rest


def _called(names: Sequence[str], apis: list[Api]) -> list[Api]:
    """Where no call has one of the very names, `__add__` is also `add`."""
    operators = set(map(counterparts.operator, names))
    return [api for api in apis if api.name.api in names] or [
        api for api in apis if counterparts.operator(api.name.api) in operators
    ]


def by_evidence(ours: list[Api], theirs: list[Api], ends_alike: bool) -> Iterator[Pair]:
    """`ends_alike` says that the layer's outputs agree, so that nothing in it went wrong."""
    agreeing, rest = _matched(ours, theirs, Api.key)
    yield from agreeing
    same_code = list(map(Api.key, ours)) == list(map(Api.key, theirs))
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


def _matched(
    ours: list[Api], theirs: list[Api], key: Callable[[Api], Hashable]
) -> tuple[list[Pair], list[Pair]]:
    """Return the pairs whose values agree, and the rest in order where as many are left of each."""
    groups: dict[Hashable, tuple[list[Api], list[Api]]] = defaultdict(lambda: ([], []))
    for side, apis in enumerate((ours, theirs)):
        for api in apis:
            groups[key(api)][side].append(api)
    agreeing: list[Pair] = []
    rest: list[Pair] = []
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


def _apart(one: Api, other: Api) -> float:
    """In 16 bits the calls of neighbouring layers may agree too, so the nearest comes first."""
    pairs = zip(one.output, other.output, strict=False)
    gaps = [
        abs(a - b)
        for ours, theirs in pairs
        for a, b in ((ours.max, theirs.max), (ours.min, theirs.min), (ours.mean, theirs.mean))
        if a is not None and b is not None
    ]
    return sum(filter(math.isfinite, gaps))


def _agree(one: Api, other: Api) -> bool:
    return _among(one.output, other.output) and _among(one.inputs, other.inputs)


def _among(ours: Sequence[TensorRecord], theirs: Sequence[TensorRecord]) -> bool:
    """Of a long list, as an optimizer passes, only the start is looked at."""
    return all(any(alike(one, other) for other in theirs[: 2 * _REACH]) for one in ours[:_REACH])
