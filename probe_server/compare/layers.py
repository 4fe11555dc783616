"""Which layer of one model stands for which of the other. A layer is known by its path."""

from collections.abc import Iterable, Iterator, Mapping

from probe_server.compare.name_mappings import ROOTS, NameMappings
from probe_server.dumps.names import Name

_LIST_OF_ONE = "0."


def path_of(name: Name) -> str:
    return name.api.rpartition(".")[0]


def is_root(path: str) -> bool:
    return all(part.isdigit() for part in path.split(".") if part)


def classes_of(names: Iterable[Name]) -> dict[str, str]:
    return {path_of(name): name.api.rpartition(".")[2] for name in names if name.is_module}


class Layers:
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
            for owner in (self._classes.get(ancestor, ""), *(ROOTS if is_root(ancestor) else ())):
                for name in self._mappings.children.get((owner, child), ()):
                    if (partner := self._under(ancestor, name)) in self._known:
                        self._mappings.used.add((owner, child))
                        return partner, True
        parent = ancestors[-1]
        return self._under(parent, path.rpartition(".")[2]), self._translated(parent)[1]

    def _under(self, ancestor: str, child: str) -> str:
        return ".".join(filter(None, (self._translated(ancestor)[0], child)))


def _prefixes(path: str) -> Iterator[str]:
    parts = path.split(".")
    return (".".join(parts[:count]) for count in range(1, len(parts) + 1))


def _start(paths: Iterable[str]) -> str:
    """A model that was given in a list has its index in front of every path."""
    return _LIST_OF_ONE if all(path.startswith(_LIST_OF_ONE) for path in paths) else ""
