"""Pairs the entries of two implementations of one model: layers first, then the calls in them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product

from probe_proto.call import MINDSPORE
from probe_proto.errors import UsageError
from probe_server.compare import cross_framework_apis, cross_framework_names
from probe_server.compare.cross_framework_apis import ApiCall, ApiPair, alike
from probe_server.compare.mapping_files import ROOTS, ApiRule, NameMappings
from probe_server.compare.pairing import leading_entries
from probe_server.compare.rows import RowPair, Side
from probe_server.dumps import call_sites
from probe_server.dumps.dump import Dump, Entry
from probe_server.dumps.elements import BadEntry, TensorRecord, tensors_in
from probe_server.dumps.names import Name, parse_name

_LIST_OF_ONE = "0."
_MOST_NESTING = 1000
_OUTSIDE = ""
_NOTHING = Entry(None, {}, None, {})


class CrossFrameworkPairing:
    """The partners of the entries and rows of two dumps. Making it may raise UsageError."""

    def __init__(self, target: Dump, bench: Dump, mappings: NameMappings) -> None:
        needs_parents = bool(mappings.children or mappings.cells)
        self._models = _Model(target, needs_parents), _Model(bench, needs_parents)
        self._mappings = mappings
        self._reversed = bench.framework == MINDSPORE != target.framework
        self._partial = not (target.is_ours and bench.is_ours)
        self._layers = _LayerPairing(self._models[0].classes, self._models[1].classes, mappings)
        self._rules: dict[str, ApiRule] = {}
        # The calls that have no parameters of their own, and lie in a layer with a partner.
        self._covered: tuple[set[str], set[str]] = set(), set()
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
        told = cross_framework_apis.rows_by_rule(name, self._rules.get(name.call), ours, theirs)
        if name.is_module:
            path = _path_of(name)
            told = cross_framework_apis.parameters(
                name, ours, theirs, lambda key, known: self._layers.parameter(path, key, known)
            )
        return cross_framework_apis.partners(name, ours, theirs, told, self._partial)

    def skip_reason(self, row: RowPair, left: str | None, right: str | None) -> str:
        """Return why a row is not judged, if it shows only how the frameworks differ."""
        if (left and right) or (row.target and row.bench):
            return cross_framework_apis.skip_reason(row)
        side = int(left is None)
        name = self._models[side].names.get(left or right or "")
        if name and name.call in self._covered[side]:
            return "the other model has no such call; the layer around it is compared"
        return ""

    def _pair_layers(self) -> dict[str, str]:
        """The same layer's calls go together by their numbers, in either direction."""
        theirs = {(_path_of(name), name.count): name for name in self._models[1].layers}
        return {
            name.call: partner.call
            for name in self._models[0].layers
            if (path := self._layers.partners.get(_path_of(name)))
            and (partner := theirs.get((path, name.count)))
        }

    def _pair_apis(self, paired: dict[str, str]) -> dict[str, str]:
        taken = {call: call for call in paired.values()}
        scopes: dict[str, tuple[list[ApiCall], list[ApiCall]]] = defaultdict(lambda: ([], []))
        for side, (model, partners) in enumerate(zip(self._models, (paired, taken), strict=True)):
            for text, name in leading_entries(model.names):
                scope, entry = model.scope(text, partners), model.entry(text)
                if scope != _OUTSIDE and not entry.parameters:
                    self._covered[side].add(name.call)
                if not name.is_module:
                    scopes[scope][side].append(ApiCall.of(name, entry))
        agreeing = set(self._ending_alike(paired))
        owners = {paired[n.call]: _owners(n) for n in self._models[0].layers if n.call in paired}
        return {
            one.name.call: other.name.call
            for scope, (ours, theirs) in scopes.items()
            for one, other in self._in_scope(
                ours, theirs, owners.get(scope, ROOTS), scope in agreeing
            )
        }

    def _ending_alike(self, paired: dict[str, str]) -> Iterator[str]:
        ours, theirs = self._models
        by_call = {name.call: name for name in theirs.layers}
        for name in ours.layers:
            if name.direction == "forward" and name.call in paired:
                one, other = ours.outputs(name), theirs.outputs(by_call[paired[name.call]])
                if one and other and alike(one[0], other[0]):
                    yield paired[name.call]

    def _in_scope(
        self, ours: list[ApiCall], theirs: list[ApiCall], owners: Sequence[str], ends_alike: bool
    ) -> Iterator[ApiPair]:
        """`owners` are the names under which the layer mapping may list the scope's layer."""
        left, right = {api.name: api for api in ours}, {api.name: api for api in theirs}
        for key in product(owners, dict.fromkeys(api.name.api for api in ours)):
            if names := self._mappings.children.get(key):
                for one, other in cross_framework_apis.renamed(
                    key[1], names, left.values(), right.values()
                ):
                    del left[one.name], right[other.name]
                    self._mappings.used.add(key)
                    yield one, other
        for given in (*self._mappings.apis, *cross_framework_names.RULES):
            rule, told = given.reversed() if self._reversed else given, given in self._mappings.apis
            for one, other in cross_framework_apis.calls_by_rule(
                rule, left.values(), right.values(), told
            ):
                del left[one.name], right[other.name]
                self._rules[one.name.call] = rule
                self._mappings.used.add(given)
                yield one, other
        yield from cross_framework_apis.by_evidence(
            list(left.values()), list(right.values()), ends_alike
        )


class _LayerPairing:
    """The bench's layer for each of the target's, by the mappings or else by its path."""

    def __init__(
        self, target: Mapping[str, str], bench: Mapping[str, str], mappings: NameMappings
    ) -> None:
        """`target` and `bench` give each path's class."""
        self._classes, self._mappings = target, mappings
        # Lists of layers are never called, so they show only in the paths of their items.
        self._known = {prefix for path in bench for prefix in _prefixes(path)}
        self._starts = _start(target), _start(bench)
        self._told = self._cells(bench)
        self._found: dict[str, tuple[str, bool]] = {}
        self.partners: dict[str, str] = {}
        taken = set()
        # What the user has mapped comes before what merely has the same name.
        for path in sorted(target, key=lambda path: not self._translated(path)[1]):
            partner = self._translated(path)[0]
            if partner in bench and partner not in taken:
                self.partners[path] = partner
                taken.add(partner)

    def parameter(self, path: str, name: str, known: Iterable[str]) -> str | None:
        """The layer mapping may rename a class's parameters as it does its children."""
        key = self._classes[path], name
        partner = next((n for n in self._mappings.children.get(key, ()) if n in known), None)
        if partner:
            self._mappings.used.add(key)
        return partner

    def _cells(self, bench: Mapping[str, str]) -> dict[str, str]:
        ours, theirs = (
            {path: path for path in side} | {f"{path}.{kind}": path for path, kind in side.items()}
            for side in (self._classes, bench)
        )
        cells = {a: b for a, b in self._mappings.cells.items() if a in ours and b in theirs}
        self._mappings.used.update(cells)
        return {ours[left]: theirs[right] for left, right in cells.items()}

    def _translated(self, path: str) -> tuple[str, bool]:
        """Return what the bench would call `path`, and whether a mapping says so."""
        if not path or path + "." == self._starts[0]:
            return self._starts[1].rstrip("."), False
        if path not in self._found:
            for prefix in _prefixes(path):  # From the root down, so that nothing recurses deeply.
                if prefix not in self._found and prefix + "." != self._starts[0]:
                    self._found[prefix] = self._from_ancestors(prefix)
        return self._found[path]

    def _from_ancestors(self, path: str) -> tuple[str, bool]:
        if path in self._told:
            return self._told[path], True
        ancestors = ["", *_prefixes(path)][:-1]
        for ancestor in ancestors:  # A child may be dotted, and the longest holds.
            child = path.removeprefix(f"{ancestor}.") if ancestor else path
            for owner in (self._classes.get(ancestor, ""), *(ROOTS if _is_root(ancestor) else ())):
                for name in self._mappings.children.get((owner, child), ()):
                    if (partner := self._under(ancestor, name)) in self._known:
                        self._mappings.used.add((owner, child))
                        return partner, True
        parent = ancestors[-1]
        return self._under(parent, path.rpartition(".")[2]), self._translated(parent)[1]

    def _under(self, ancestor: str, child: str) -> str:
        return ".".join(filter(None, (self._translated(ancestor)[0], child)))


class _Model:
    """One dump's entries, and the layers around them."""

    def __init__(self, dump: Dump, needs_parents: bool) -> None:
        self.dump = dump
        self.names = {text: name for text in dump.data if (name := parse_name(text))}
        path = dump.path.with_name(call_sites.CONSTRUCT_FILE)
        self.parents = call_sites.read_parents(path) if needs_parents or path.is_file() else {}
        around = filter(None, map(parse_name, set(self.parents.values())))
        self.layers = {name for name in (*self.names.values(), *around) if name.is_module}
        self.classes = {_path_of(name): name.api.rpartition(".")[2] for name in self.layers}
        if needs_parents and not self.layers:
            raise UsageError(f"{dump.path} holds no layers to map; dump at level mix or L0")

    def scope(self, text: str, partners: Mapping[str, str]) -> str:
        """Return the innermost layer around an entry that has a partner, as the bench calls it."""
        for _ in range(_MOST_NESTING):
            if not (text := self.parents.get(text, "")):
                break
            if (name := parse_name(text)) and name.call in partners:
                return partners[name.call]
        return _OUTSIDE

    def entry(self, text: str) -> Entry:
        """Return an entry, or an empty one. Damage is reported when its rows are made."""
        try:
            return self.dump.entry(text) if text in self.dump.data else _NOTHING
        except BadEntry:
            return _NOTHING

    def outputs(self, layer: Name) -> list[TensorRecord]:
        return tensors_in(self.entry(f"{layer.operator}.forward.{layer.count}").output)


def _path_of(name: Name) -> str:
    return name.api.rpartition(".")[0]


def _is_root(path: str) -> bool:
    return all(part.isdigit() for part in path.split(".") if part)


def _owners(layer: Name) -> tuple[str, ...]:
    path, _, kind = layer.api.rpartition(".")
    return (kind, *ROOTS) if _is_root(path) else (kind,)


def _prefixes(path: str) -> Iterator[str]:
    parts = path.split(".")
    return (".".join(parts[:count]) for count in range(1, len(parts) + 1))


def _start(paths: Iterable[str]) -> str:
    """A model that was given in a list has its index in front of every path."""
    return _LIST_OF_ONE if all(path.startswith(_LIST_OF_ONE) for path in paths) else ""
