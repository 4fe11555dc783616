"""Pairs the entries of two implementations of one model: layers first, then the APIs in each.

The two need not make the same calls. An API is paired only where the evidence is good, since its
layer's inputs and outputs are compared anyway.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from probe_proto.call import MINDSPORE
from probe_proto.errors import UsageError
from probe_server.compare import counterparts, crossed_rows, layers
from probe_server.compare.crossed_rows import alike
from probe_server.compare.name_mappings import ApiRule, NameMappings
from probe_server.compare.rows import Row, Side, is_ours, plain_shape
from probe_server.dumps import places
from probe_server.dumps.dump import Dump
from probe_server.dumps.elements import BadEntry, TensorRecord, tensors_in
from probe_server.dumps.names import Name, parse_name

# How far from its place in the order a call's partner is looked for.
_REACH = 16
_MOST_NESTING = 1000
_OUTSIDE = ""


class _Api(NamedTuple):
    name: Name
    inputs: list[TensorRecord]
    output: list[TensorRecord]  # Only the first, since each framework adds others of its own.
    transposes: bool

    @property
    def shapes(self) -> Hashable:
        return tuple(sorted(map(plain_shape, self.inputs))), tuple(map(plain_shape, self.output))

    def is_called(self, api: str) -> bool:
        return api in (self.name.operator, f"{self.name.kind}.{self.name.api.rpartition('.')[2]}")


class _Model:
    def __init__(self, dump: Dump, needs_parents: bool) -> None:
        self.dump = dump
        self.names = {text: name for text in dump.data if (name := parse_name(text))}
        path = dump.path.with_name(places.CONSTRUCT_FILE)
        self.parents = places.read_parents(path) if needs_parents or path.is_file() else {}
        around = filter(None, map(parse_name, set(self.parents.values())))
        self.layers = {name for name in (*self.names.values(), *around) if name.is_module}
        if needs_parents and not self.layers:
            raise UsageError(f"{dump.path} holds no layers to map; dump at level mix or L0")

    def scope(self, text: str, paired: Callable[[Name], str | None]) -> str:
        """Return the innermost layer around an entry that has a partner, as the bench calls it."""
        for _ in range(_MOST_NESTING):
            if not (text := self.parents.get(text, "")):
                break
            if (name := parse_name(text)) and (partner := paired(name)):
                return partner
        return _OUTSIDE

    def apis(self) -> Iterator[tuple[str, _Api]]:
        """Yield the forward entries, or the backward ones of a dump that has no others."""
        forward = {name.call for name in self.names.values() if name.direction == "forward"}
        for text, name in self.names.items():
            if name.is_module or (name.direction != "forward" and name.call in forward):
                continue
            try:
                entry = self.dump.entry(text)
            except BadEntry:
                continue
            inputs = tensors_in([entry.args or [], entry.kwargs])
            # These may transpose an operand inside, and msprobe does not say whether.
            transposes = name.kind == "Primitive" and name.api.endswith("MatMul")
            transposes &= any(entry.kwargs.get(f"transpose_{x}") is not False for x in "ab")
            yield text, _Api(name, inputs, tensors_in(entry.output or [])[:1], transposes)


class Crossing:
    """Raises UsageError."""

    def __init__(self, target: Dump, bench: Dump, mappings: NameMappings) -> None:
        needs_parents = bool(mappings.children or mappings.cells)
        self._models = _Model(target, needs_parents), _Model(bench, needs_parents)
        self._mappings = mappings
        self._reversed = bench.framework == MINDSPORE != target.framework
        self._partial = not (is_ours(target) and is_ours(bench))
        ours, theirs = (layers.classes_of(model.layers) for model in self._models)
        self._layers = layers.Layers(ours, theirs, mappings)
        self._rules: dict[str, ApiRule] = {}
        self._inside: tuple[set[str], set[str]] = set(), set()  # The calls in paired layers.
        calls = self._pair_layers()
        calls |= self._pair_apis(calls)
        known = {(name.call, name.direction): text for text, name in self._models[1].names.items()}
        self.pairs = {
            text: known[key]
            for text, name in self._models[0].names.items()
            if (key := (calls.get(name.call, ""), name.direction)) in known
        }

    def partners(self, left: str, ours: dict[str, Side], theirs: dict[str, Side]) -> dict[str, str]:
        """Return which row of the bench's entry each row of `left` goes with, by their suffixes."""
        name = self._models[0].names.get(left)
        if name is None:
            return {suffix: suffix for suffix in ours}
        told = crossed_rows.by_rule(name, self._rules.get(name.call), ours, theirs)
        if name.is_module:
            path = layers.path_of(name)
            told = crossed_rows.parameters(
                name, ours, theirs, lambda key, known: self._layers.parameter(path, key, known)
            )
        return crossed_rows.partners(name, ours, theirs, told, self._partial)

    def excuse(self, row: Row, left: str | None, right: str | None) -> str:
        """Return why a row is not judged, if it shows only how the frameworks differ."""
        if (left and right) or (row.target and row.bench):
            return crossed_rows.excuse(row)
        side = int(left is None)
        name = self._models[side].names.get(left or right or "")
        if name and name.call in self._inside[side]:
            return "the other model has no such call; the layer around it is compared"
        return ""

    def _pair_layers(self) -> dict[str, str]:
        """The same layer's calls go together by their numbers, in either direction."""
        theirs = {(layers.path_of(name), name.count): name for name in self._models[1].layers}
        return {
            name.call: partner.call
            for name in self._models[0].layers
            if (path := self._layers.partners.get(layers.path_of(name)))
            and (partner := theirs.get((path, name.count)))
        }

    def _pair_apis(self, paired: dict[str, str]) -> dict[str, str]:
        taken = {call: call for call in paired.values()}
        scopes: dict[str, tuple[list[_Api], list[_Api]]] = defaultdict(lambda: ([], []))
        for side, (model, partners) in enumerate(zip(self._models, (paired, taken), strict=True)):
            for text, api in model.apis():
                scope = model.scope(text, lambda name: partners.get(name.call))  # noqa: B023
                scopes[scope][side].append(api)
                if scope != _OUTSIDE:
                    self._inside[side].add(api.name.call)
        return {a: b for ours, theirs in scopes.values() for a, b in self._in_scope(ours, theirs)}

    def _in_scope(self, ours: list[_Api], theirs: list[_Api]) -> Iterator[tuple[str, str]]:
        same_code = list(map(_key, ours)) == list(map(_key, theirs))
        left, right = {api.name: api for api in ours}, {api.name: api for api in theirs}
        for given in (*self._mappings.apis, *counterparts.RULES):
            rule, told = given.reversed() if self._reversed else given, given in self._mappings.apis
            named = [
                [api for api in side.values() if api.is_called(name)]
                for side, name in zip((left, right), rule.apis, strict=True)
            ]
            groups = [(named[0], named[1])] if told else _grouped(*named, lambda api: api.shapes)
            for one, other in (pair for group in groups for pair in _matched(*group, sure=True)):
                del left[one.name], right[other.name]
                self._rules[one.name.call] = rule
                self._mappings.used.add(given)
                yield one.name.call, other.name.call
        for group in _grouped(list(left.values()), list(right.values()), _key):
            for one, other in _matched(*group, sure=same_code):
                yield one.name.call, other.name.call


def _key(api: _Api) -> Hashable:
    return counterparts.operator(api.name.api), api.name.direction, api.transposes, api.shapes


def _grouped(
    ours: list[_Api], theirs: list[_Api], key: Callable[[_Api], Hashable]
) -> list[tuple[list[_Api], list[_Api]]]:
    groups: dict[Hashable, tuple[list[_Api], list[_Api]]] = defaultdict(lambda: ([], []))
    for side, apis in enumerate((ours, theirs)):
        for api in apis:
            groups[key(api)][side].append(api)
    return list(groups.values())


def _matched(ours: list[_Api], theirs: list[_Api], sure: bool) -> Iterator[tuple[_Api, _Api]]:
    """Pair calls whose values agree, and the rest in order if as many are left on each side.

    Unless it is `sure` that these are the same calls, the rest must have an input in common.
    """
    open_, rest, last = dict(enumerate(theirs)), [], -1
    for one in ours:
        near = (at for at in range(last - _REACH, last + _REACH + 1) if at in open_)
        found = next((at for at in near if _agree(one, open_[at])), None)
        if found is None:
            rest.append(one)
            last += len(ours) == len(theirs)
        else:
            yield one, open_.pop(last := found)
    if len(rest) == len(open_):
        for one, other in zip(rest, open_.values(), strict=True):
            if sure or any(_among(tensor, other.inputs) for tensor in one.inputs):
                yield one, other


def _agree(one: _Api, other: _Api) -> bool:
    sides = (one.inputs, other.inputs), (one.output, other.output)
    return all(_among(tensor, theirs) for ours, theirs in sides for tensor in ours)


def _among(tensor: TensorRecord, others: Sequence[TensorRecord]) -> bool:
    return any(alike(tensor, other) for other in others[: 4 * _REACH])
