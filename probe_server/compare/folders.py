"""From the two paths that the user gives to the pairs of dumps under them."""

import re
from pathlib import Path
from typing import NamedTuple

from probe_proto.errors import UsageError
from probe_proto.indices import Indices
from probe_server.dumps.dump import DUMP_FILE, folder_number


class DumpPair(NamedTuple):
    """The dump.json of the run under test, and that of the run that is trusted."""

    target: Path
    bench: Path
    label: str  # Such as `step1_rank0-rank0`. Empty if two files were given.


def pair_dumps(
    target: Path, bench: Path, ranks: Indices, steps: Indices
) -> tuple[list[DumpPair], list[Path]]:
    """Return the pairs by rank and then step, and the dumps with no partner. Raises UsageError."""
    (left, left_depth), (right, right_depth) = _find(target), _find(bench)
    with_steps = left_depth == right_depth == 2
    if not with_steps and len(left) == len(right) == 1:
        named = left_depth > 0 and right_depth > 0
        return [DumpPair(left[0], right[0], _label(left[0], right[0]) if named else "")], []
    if left_depth != right_depth:
        raise UsageError(
            f"{target} and {bench} are not alike; give two {DUMP_FILE} files, two step folders or "
            "two dump folders"
        )
    ours, theirs = (_by_place(side, with_steps, ranks, steps) for side in (left, right))
    pairs = []
    for place in sorted(ours.keys() & theirs.keys()):
        prefix = f"step{place[2]}_" if with_steps else ""
        label = prefix + _label(ours[place], theirs[place])
        pairs.append(DumpPair(ours.pop(place), theirs.pop(place), label))
    if not pairs:
        raise UsageError(
            f"{target} and {bench} have no chosen step and rank in common; give two {DUMP_FILE} "
            "files to compare them anyway"
        )
    return pairs, [*ours.values(), *theirs.values()]


def without_dump(path: Path, ranks: Indices, steps: Indices) -> list[Path]:
    """Return the chosen ranks' folders under `path` that have lost their dump, or never got it."""
    return [
        folder
        for pattern in ("rank*", "proc*", "step*/rank*", "step*/proc*")
        for folder in sorted(path.glob(pattern))
        if re.fullmatch(r"(rank|proc)\d*", folder.name)
        and (folder_number(folder) or 0) in ranks
        and (folder.parent == path or (folder_number(folder.parent) or 0) in steps)
        and not (folder / DUMP_FILE).exists()
    ]


def _find(path: Path) -> tuple[list[Path], int]:
    """Return the dumps, and how many folders lie between."""
    try:
        if not path.is_dir():
            return [path], 0
        for depth in range(3):
            if found := sorted(path.glob("*/" * depth + DUMP_FILE)):
                return found, depth
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}; check the path") from None
    raise UsageError(f"{path} holds no {DUMP_FILE}; give a dump's folder, or one step's")


def _by_place(
    paths: list[Path], with_steps: bool, ranks: Indices, steps: Indices
) -> dict[tuple[int, str, int], Path]:
    """A step's only folder is rank 0, though msprobe calls it `rank` or `proc<pid>`."""
    found = {}
    for path in paths:
        rank = folder_number(path.parent)
        step = folder_number(path.parent.parent) if with_steps else 0
        if step is None or (with_steps and step not in steps):
            continue
        if rank is None and len(list(path.parent.parent.glob(f"*/{DUMP_FILE}"))) > 1:
            found[-1, path.parent.name, step] = path
        elif (rank or 0) in ranks:
            found[rank or 0, "", step] = path
    return found


def _label(*paths: Path) -> str:
    return "-".join(f"rank{folder_number(path.parent) or 0}" for path in paths)
