"""Goes through one pair of dumps in the order of the run, and makes the rows of their table."""

from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from probe_proto.errors import UsageError
from probe_server.compare import cross_framework_names, mapping_files, pairing, result_table, rows
from probe_server.compare.cross_framework import CrossFrameworkPairing
from probe_server.compare.divergence import DivergenceTracker
from probe_server.compare.non_finite import NonFiniteSearch
from probe_server.compare.rows import Mode, RowOutcome, RowPair, Side
from probe_server.compare.summary import First, PairResult, RowLocation
from probe_server.dumps import call_sites
from probe_server.dumps.dump import Dump
from probe_server.dumps.elements import BadEntry, TensorRecord, tensors_in
from probe_server.dumps.names import Name, parse_name
from probe_server.verdict.outcome import Status


class RowBuilder:
    """The maker of one table's rows: it pairs and measures them, and has a tracker judge them."""

    def __init__(
        self,
        target: Dump,
        bench: Dump,
        fuzzy: bool,
        mapping: Mapping[str, str],
        names: mapping_files.NameMappings,
        stack_file: Path,
    ) -> None:
        self.used: set[str] = set()  # The keys of the mapping that paired something.
        self.derived: list[tuple[str, str | None]] = []  # Across frameworks, each row's partner.
        is_cross = target.framework != bench.framework or names.asked
        self._cross_pairing = CrossFrameworkPairing(target, bench, names) if is_cross else None
        self._target, self._bench = target, bench
        self._mixed = target.is_ours != bench.is_ours and not is_cross
        self._stack_file = stack_file
        self._mapping = mapping_files.apply_data_mapping(mapping, target, bench)
        self._mapped_sides = lru_cache(maxsize=8)(lambda name: _sides(bench, name))
        # The two tools count some calls differently.
        pair = pairing.by_sequence if fuzzy or self._mixed else pairing.by_name
        pairs = self._cross_pairing.pairs if self._cross_pairing else pair(target, bench)
        taken = set(self._mapping.entries.values())
        self._pairs = {left: right for left, right in pairs.items() if right not in taken}
        self._pairs.update(self._mapping.entries)
        self.used.update(self._mapping.entries)

    @cached_property
    def stacks(self) -> dict[str, list[str]]:
        """The frames of each of the target's entries. Raises UsageError."""
        return call_sites.read_stacks(self._stack_file)

    def cells(
        self, table: PairResult, tracker: DivergenceTracker, with_stacks: bool
    ) -> Iterator[list[object]]:
        """Yield each row's cells, and count it in `table`."""
        search = NonFiniteSearch()
        for at, (left, right) in enumerate(
            pairing.in_order(self._target, self._bench, self._pairs)
        ):
            frames = self.stacks.get(left or "", []) if with_stacks else []
            name = parse_name(text := left or right or "") or Name("", text, 0, "forward")
            judged = self._judged(name, left, right, table.mode, tracker)
            if not table.non_finite and (found := search.first_in(name, judged)):
                place = self._place(left, right, found[0])._replace(message=found[1])
                table.non_finite = First(place, found[0].side.role, at)
            table.has_unwritten_nans = bool(search.unwritten)
            for row in judged:
                assert row.outcome is not None
                table.findings[row.outcome] += 1
                if row.outcome.status is Status.SKIP:
                    table.reasons[row.message] += 1
                if row.outcome is not RowOutcome.AGREES and row.outcome not in table.firsts:
                    table.firsts[row.outcome] = place = self._place(left, right, row)
                    if row.outcome is RowOutcome.DIVERGES:
                        table.divergence = First(place, row.side.role, at)
                if self._cross_pairing and row.target:
                    self.derived.append((row.target.name, row.bench and row.bench.name))
                yield result_table.cells(row, table.mode, frames)
                frames = []

    def _judged(
        self,
        name: Name,
        left: str | None,
        right: str | None,
        mode: Mode,
        tracker: DivergenceTracker,
    ) -> list[RowPair]:
        try:
            found = self._paired(left, right)
        except BadEntry as problem:
            target, bench = (Side(text, "input", None) if text else None for text in (left, right))
            return [RowPair(target, bench, outcome=RowOutcome.DAMAGED, message=str(problem))]
        apart: list[RowPair] = []
        if self._mixed and name.direction == "backward" and left and right:
            found, apart = _shared_with_msprobe(name, found)
        for row in found:
            rows.measure(row, self._target, self._bench, mode == "tensor")
            if reason := self._skip_reason(row, left, right):
                row.settle(RowOutcome.UNJUDGED, reason)
                tracker.note_unjudged(row)
        open_ = [row for row in found if row.outcome is None]
        tracker.judge(name, open_, [_context(self._target, left), _context(self._bench, right)])
        for row in apart:
            row.settle(RowOutcome.UNJUDGED, "msprobe records only a part of this backward")
        return found + apart

    def _skip_reason(self, row: RowPair, left: str | None, right: str | None) -> str:
        if told := self._mapping.alone & {left, row.side.name} if row.target else None:
            self.used.update(told)
            return "the mapping gives it no partner"
        if cross_framework_names.is_scratch(row.side.name):
            return "MindSpore leaves this output unwritten on some devices"
        return self._cross_pairing.skip_reason(row, left, right) if self._cross_pairing else ""

    def _paired(self, left: str | None, right: str | None) -> list[RowPair]:
        """Return the rows of two entries, outputs last. Raises BadEntry."""
        claimed = self._mapping.claimed
        theirs = {k: s for k, s in _sides(self._bench, right).items() if s.name not in claimed}
        ours, found = _sides(self._target, left), []
        across_frameworks = self._cross_pairing is not None
        suffixes = {suffix: suffix for suffix in ours}
        if self._cross_pairing and left:
            suffixes = self._cross_pairing.partners(left, ours, theirs)
        for suffix, side in ours.items():
            if self._mapping.alone & {left, side.name}:
                partner = None
            elif mapped := self._mapping.rows.get(side.name):
                if partner := self._mapped_sides(mapped[0]).get(mapped[1]):
                    self.used.add(side.name)
            else:
                partner = theirs.pop(suffixes.get(suffix, ""), None)
            found.append(RowPair(side, partner, across_frameworks=across_frameworks))
        found += [RowPair(None, side) for side in theirs.values()]
        return sorted(found, key=lambda row: row.side.role == "output")

    def _place(self, left: str | None, right: str | None, row: RowPair) -> RowLocation:
        call = (left if row.target else right) or ""
        context = _context(self._target if row.target else self._bench, call)
        if isinstance(context, Mapping):
            module, source = (str(context.get(key) or "") for key in ("module", "source"))
            return RowLocation(call, row.side.name, module, source, row.message)
        name = parse_name(call)
        forward = call
        if name and not name.is_module:
            forward = f"{name.call}.forward"
            name = parse_name(self._parents.get(forward) or self._parents.get(call, ""))
        module = name.api.rpartition(".")[0] if name else ""
        try:
            source = call_sites.source_line(self.stacks.get(forward, [])) if row.target else ""
        except UsageError:
            source = ""
        return RowLocation(call, row.side.name, module, source, row.message)

    @cached_property
    def _parents(self) -> dict[str, str]:
        try:
            return call_sites.read_parents(self._target.path.with_name(call_sites.CONSTRUCT_FILE))
        except UsageError:
            return {}


def mode_of(dump: Dump) -> Mode:
    """Return what a dump holds. It does not say if it has checksums, so its first tensor tells."""
    for name in dump.data:
        try:
            values = [side.value for _, side in rows.sides(name, dump.entry(name))]
        except BadEntry:
            continue
        for record in tensors_in(values):
            if record.file or record.md5 or record.max is not None:
                return "tensor" if record.file else "md5" if record.md5 else "statistics"
    return "tensor" if dump.task == "tensor" else "statistics"


def _shared_with_msprobe(name: Name, found: list[RowPair]) -> tuple[list[RowPair], list[RowPair]]:
    """Split a backward's rows into those that mean the same in both tools' dumps, and the rest.

    What leaves an API is, for msprobe, what leaves its last autograd node. Of a module it has no
    gradient for a keyword argument, nor what one output passes to another that it was made from.
    """

    def is_tensor(side: Side | None) -> bool:
        return side is not None and isinstance(side.value, TensorRecord)

    inputs = (row for row in found if row.side.role == "input")
    arriving = sum(is_tensor(row.target) or is_tensor(row.bench) for row in inputs)

    def is_shared(row: RowPair) -> bool:
        if not name.is_module:
            return row.side.role != "output"
        return arriving < 2 if row.side.role == "input" else row.records is not None

    return [row for row in found if is_shared(row)], [row for row in found if not is_shared(row)]


def _sides(dump: Dump, name: str | None) -> dict[str, Side]:
    try:
        return dict(rows.sides(name, dump.entry(name))) if name is not None else {}
    except BadEntry as problem:
        raise BadEntry(f"in {dump.path}, {problem}") from None


def _context(dump: Dump, name: str | None) -> Any:
    content = dump.data[name] if name is not None else None
    return content.get("context", {} if dump.is_ours else None) if isinstance(content, dict) else {}
