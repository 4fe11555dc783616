"""Writes reproducers and error data. They hold the job's data, so only the owner can read them."""

import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from probe_proto.call import MINDSPORE, Call, Tensor, leaves
from probe_proto.graph import is_of_graph
from probe_proto.torch_values import to_torch
from probe_server.diagnosis import Destination, graphs, saved_call
from probe_server.diagnosis.saved_call import NotKept
from probe_server.replay import habits, templates
from probe_server.replay.graphs import carries_graph
from probe_server.replay.skip_reasons import NotJudged
from probe_server.verdict.outcome import Insight, Row
from probe_server.verdict.output_verdict import Fault

# For each job. The results themselves come first, so this much of the disk stays free.
REPRODUCER_BYTES = 2 << 30
DISK_RESERVE_BYTES = 1 << 30
_SCRIPT = "reproduce.py"
# For each framework, the files of a reproducer and their originals.
_KITS = {
    "": {_SCRIPT: _SCRIPT, "shrink.py": "shrink.py"},
    MINDSPORE: {_SCRIPT: "reproduce_mindspore.py"},
}
_GRAPH_KIT = {**_KITS[""], "subgraph.py": "subgraph.py"}


def write_artifacts(destination: Destination, call: Call, row: Row, fault: Fault | None) -> Insight:
    """Write the reproducer if there is none yet, and any error data. Return what became of each."""
    insight, script = Insight(), reproducer_path(destination, call, row)
    try:
        if not Path(destination.folder, script).exists():
            _write_reproducer(destination, call, row, fault)
        insight["reproducer"] = str(script)
    except Exception as error:
        insight["no_reproducer"] = _reason(error)
    try:
        if destination.error_data:
            write_error_data(destination, call)
    except Exception as error:
        insight["unsaved"] = _reason(error)
    return insight


def reproducer_path(destination: Destination, call: Call, row: Row) -> Path:
    """Return the script's path in the job's folder. An operator has one for each status."""
    name = f"{_file_name(call.operator)}.{row.status.value}"
    return Path(f"reproducers_{destination.stamp}", name, _SCRIPT)


def _write_reproducer(destination: Destination, call: Call, row: Row, fault: Fault | None) -> None:
    if call.unreadable:
        raise NotKept("its values were not sent, since the server has no reference for it")
    target = Path(destination.folder, reproducer_path(destination, call, row)).parent
    size = sum(len(t.data) for t in leaves([call.inputs, call.incoming]) if t is not None)
    used = sum(file.stat().st_size for file in target.parent.glob("[!.]*/call.*"))
    if used + size > REPRODUCER_BYTES:
        raise NotKept(f"it would take this job's reproducers over {REPRODUCER_BYTES >> 30} GiB")
    with _writing(destination, target.parent, size):
        draft = Path(tempfile.mkdtemp(prefix=".", dir=target.parent))
        try:
            if call.framework == MINDSPORE:
                saved_call.save_mindspore(call, fault, row.message, draft / "call.npz")
            elif fault and carries_graph(call):
                torch.save(graphs.pack(call, fault, row.message), draft / "call.pt")
            else:
                torch.save(saved_call.pack(call, fault, row.message), draft / "call.pt")
            kit = _GRAPH_KIT if is_of_graph(call.operator) else _KITS[call.framework]
            for name, source in kit.items():
                shutil.copyfile(Path(__file__).with_name("kit") / source, draft / name)
            for file in draft.iterdir():
                file.chmod(0o600)
            with suppress(OSError):  # Another worker was quicker.
                draft.rename(target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def write_error_data(destination: Destination, call: Call) -> None:
    """Save a call's tensors under msprobe's names, and as JSON the facts that those leave out."""
    site, stem = call.site, f"{_file_name(call.site.api)}.{call.site.direction}"
    parts: dict[str, list[Any]] = {"input": [], "output.device": [], "output.bench": []}
    given = [call.args, list(call.kwargs.values())]
    for leaf in leaves(given if call.incoming is None else call.incoming):
        parts["input"].append(to_torch(leaf) if isinstance(leaf, Tensor) else leaf)
    if carries_graph(call):
        results = leaves([call.result, list(call.writes.values())])
        parts["output.device"] = [to_torch(r) if isinstance(r, Tensor) else r for r in results]
    with suppress(NotJudged):
        for replay in templates.replays(call):
            parts["output.device"] += [output.actual for output in replay.outputs]
            likeliest = habits.readings(call, replay)[-1].replay
            parts["output.bench"] += likeliest.prepared().expected()
    folder = Path(destination.folder, f"ut_error_data{destination.stamp}")
    values = {
        f"{stem}.{part}.{at}.pt": value
        for part, group in parts.items()
        for at, value in enumerate(group)
        if isinstance(value, torch.Tensor | bool | int | float | str)
    }
    size = sum(value.nbytes for value in values.values() if isinstance(value, torch.Tensor))
    with _writing(destination, folder, size):
        facts = _claim(folder, f"rank{destination.rank}.step{site.step}", f"{stem}.json")
        said = {"operator": call.operator, "rank": destination.rank, **vars(site)}
        if call.excerpts:
            said["excerpts"] = list(map(vars, call.excerpts))
        facts.write_text(json.dumps(said))
        for name, value in values.items():
            (path := facts.with_name(name)).touch(0o600)
            torch.save(value.clone() if isinstance(value, torch.Tensor) else value, path)


@contextmanager
def _writing(destination: Destination, folder: Path, size: int) -> Iterator[None]:
    try:
        Path(destination.folder).mkdir(exist_ok=True)
        if shutil.disk_usage(destination.folder).free - size < DISK_RESERVE_BYTES:
            raise NotKept(f"the disk would have under {DISK_RESERVE_BYTES >> 30} GiB left")
        folder.mkdir(0o700, exist_ok=True)
        yield
    except OSError as error:
        raise NotKept(f"it could not be written: {error.strerror}") from None


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, NotKept) else f"saving it failed: {error!r}"[:200]


def _file_name(text: str) -> str:
    """Make a name from the wire safe. One that is changed gets a digest, to stay distinct."""
    name = re.sub(r"[^A-Za-z0-9_.]|^\.", "_", text)[:150]
    return name if name == text else f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def _claim(folder: Path, spare: str, name: str) -> Path:
    """Make the file `name`. Names repeat in each step, rank and kernel: those get a subfolder."""
    place, number = folder, 0
    while True:
        place.mkdir(0o700, exist_ok=True)
        with suppress(FileExistsError):
            (place / name).touch(0o600, exist_ok=False)
            return place / name
        number += 1
        place = folder / (spare if number == 1 else f"{spare}-{number}")
