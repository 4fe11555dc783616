"""Compares two runs' dumps, and finds the first call at which they differ beyond rounding."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from probe_proto import config
from probe_proto.errors import UsageError
from probe_proto.files import as_path
from probe_proto.indices import Indices
from probe_server.compare import result_table
from probe_server.compare.divergence import DivergenceTracker
from probe_server.compare.folders import DumpPair, pair_dumps, without_dump
from probe_server.compare.mapping_files import NameMappings, Option, read_mapping, write_mapping
from probe_server.compare.row_builder import RowBuilder, mode_of
from probe_server.compare.rows import Mode
from probe_server.compare.summary import Comparison, PairResult
from probe_server.dumps.call_sites import STACK_FILE
from probe_server.dumps.dump import DUMP_FILE, Dump, read_dump
from probe_server.report.tables import new_files, printable
from probe_server.report.terminal import Terminal

__all__ = ["Comparison", "compare"]

PathName = str | os.PathLike[str]
_KEYS = ("npu_path", "bench_path", "stack_path", "is_print_compare_log")


def compare(
    input_param: Mapping[str, Any] | PathName,
    output_path: PathName,
    stack_mode: bool | None = False,
    auto_analyze: bool = True,
    fuzzy_match: bool = False,
    *,
    data_mapping: PathName | None = None,
    layer_mapping: Option = None,
    cell_mapping: Option = None,
    api_mapping: Option = None,
    xlsx: bool = False,
    ranks: Iterable[int | str] | str | None = None,
    steps: Iterable[int | str] | str | None = None,
) -> Comparison:
    """Write a `compare_result` for each pair of dumps, and return what was found.

        found = compare({"npu_path": "npu/step0", "bench_path": "gpu/step0"}, "out")
        print(found.tables[0].parting)

    `input_param` is the object that `probe compare -i` reads, or its file. A `stack_mode` of None
    adds the stacks if there are any. `auto_analyze` is msprobe's: the first divergence is always
    found. `layer_mapping`, `cell_mapping` and `api_mapping` are each a file, or True for the
    built-in rules alone. Input that cannot be used raises UsageError, which is a ValueError.
    """
    file = None
    if isinstance(input_param, str | os.PathLike):
        file = config.load(Path(input_param).expanduser())
    settings = _settings(dict(file.items()) if file else input_param)
    base = file.path if file else None
    target, bench = (_path(settings, key, base) for key in _KEYS[:2])
    found = Comparison(notes=[*_remarks(settings), *(file.guesses() if file else ())])
    mapping = {} if data_mapping is None else read_mapping(Path(data_mapping).expanduser())
    names = NameMappings.read(layer_mapping, cell_mapping, api_mapping)
    chosen = Indices.parse(ranks, "--rank"), Indices.parse(steps, "--step")
    pairs, alone = pair_dumps(target, bench, *chosen)
    found.gaps += [f"{path} has no partner" for path in alone]
    for side in target, bench:
        found.gaps += [f"{path} holds no {DUMP_FILE}" for path in without_dump(side, *chosen)]
    stack_file = None
    if settings.get("stack_path") and len(pairs) == 1:
        stack_file = _path(settings, "stack_path", base)
    folder = Path(output_path).expanduser()
    unused, trackers = dict(mapping), dict[str, DivergenceTracker]()
    try:
        for pair in pairs:
            tracker = trackers.setdefault(pair.label.rpartition("_")[2], DivergenceTracker())
            stacks = stack_file or pair.target.with_name(STACK_FILE)
            dumps, mode = _begin_step(pair, tracker, found)
            builder = RowBuilder(*dumps, fuzzy_match, mapping, names, stacks)
            with_stacks = stacks.is_file() if stack_mode is None else stack_mode
            if with_stacks and not builder.stacks:
                found.notes.append(f"{stacks} is empty")
            folder.mkdir(parents=True, exist_ok=True)
            suffix = f"_{pair.label}" if pair.label else ""
            (path,) = new_files(folder, [f"compare_result{suffix}"], ".xlsx" if xlsx else ".csv")
            table = PairResult(path, pair.label, mode, dump=pair.target)
            rows = builder.cells(table, tracker, with_stacks)
            result_table.write(path, result_table.COLUMNS[mode], rows)
            if builder.derived:
                (table.mapping,) = new_files(folder, [f"data_mapping{suffix}"], ".yaml")
                write_mapping(table.mapping, builder.derived)
            found.tables.append(table)
            unused = {left: right for left, right in unused.items() if left not in builder.used}
    except OSError as error:
        raise UsageError(
            f"cannot write in {folder}: {error.strerror}; choose another folder"
        ) from None
    found.gaps += [f"the mapping's `{a}: {b}` matches nothing" for a, b in unused.items()]
    found.gaps += [f"{line} matches nothing" for line in names.unused()]
    if names.children and names.used.isdisjoint(names.children):
        found.gaps.append("no line of the layer mapping matches; its left side is that of -tp")
    lines = list(found.lines())
    if str(settings.get("is_print_compare_log")).lower() == "false":
        lines = [line for line in lines if not line.startswith(" ")]
    Terminal().say("\n".join(map(printable, lines)))
    return found


def _begin_step(
    pair: DumpPair, tracker: DivergenceTracker, found: Comparison
) -> tuple[tuple[Dump, Dump], Mode]:
    """Return the two dumps and what they are compared by, and start `tracker` on them."""
    target, bench = read_dump(pair.target), read_dump(pair.bench)
    modes = mode_of(target), mode_of(bench)
    mode: Mode = modes[0] if modes[0] == modes[1] else "statistics"
    if modes[0] != modes[1]:
        found.notes.append(f"the dumps hold {modes[0]} and {modes[1]}, so statistics are compared")
    for dump in target, bench:
        found.gaps += [f"{dump.path} is incomplete: {cause}" for cause in dump.gaps]
        if _is_reordered(dump):
            raise UsageError(
                f"{dump.path} has lost the order of its run, which the comparison follows; give "
                "the file as it was dumped, or save it with a tool that does not sort keys"
            )
    trained = bool(target.step or bench.step)
    if trained and not pair.label.startswith("step"):
        found.notes.append("honest runs drift with each update; step 0 is the surest to compare")
    across_frameworks = target.framework != bench.framework
    tracker.begin_step(mode, not (target.is_ours and bench.is_ours), trained, across_frameworks)
    return (target, bench), mode


def _is_reordered(dump: Dump) -> bool:
    """A few backward calls may be those of an earlier step, but not all."""
    places = {name: at for at, name in enumerate(dump.data)}
    early = [
        at < places[forward]
        for name, at in places.items()
        if name.endswith(".backward")
        and (forward := name.replace(".backward", ".forward")) in places
    ]
    return len(early) > 1 and all(early)


def _settings(input_param: object) -> dict[str, Any]:
    """Before 1.1, a key had `_json` in it."""
    if not isinstance(input_param, Mapping):
        raise UsageError('input_param must be like {"npu_path": ..., "bench_path": ...}')
    return {str(key).replace("_json_", "_"): value for key, value in input_param.items()}


def _remarks(settings: Mapping[str, Any]) -> Iterable[str]:
    for key in sorted(settings.keys() - set(_KEYS)):
        yield f"{key} is not a setting and is ignored{config.suggestion(key, _KEYS)}"


def _path(settings: Mapping[str, Any], key: str, source: Path | None) -> Path:
    """A relative path starts at the working folder, or else beside the file that names it."""
    value = settings.get(key)
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip():
        where = f"{source}: " if source else ""
        state = "missing" if value is None else repr(value)[:80]
        raise UsageError(f"{where}{key} is {state}; give the path of a dump.json or a step folder")
    if "\0" in os.fspath(value):
        raise UsageError(f"{key} holds a null character; correct the path")
    path = Path(os.path.expanduser(as_path(os.fspath(value).strip())))
    if source and not os.path.exists(path) and os.path.exists(source.parent / path):
        return source.parent / path
    return path
