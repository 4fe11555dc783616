"""What is kept on disk of failing calls. It holds the job's data, so only its owner can read it."""

import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from probe_proto.call import MINDSPORE, Call, Tensor, leaves
from probe_proto.torch_values import to_torch
from probe_server.diagnosis import saved_call
from probe_server.diagnosis.saved_call import NotKept
from probe_server.replay import habits, templates
from probe_server.replay.failure import NotJudged
from probe_server.verdict.fault import Fault
from probe_server.verdict.outcome import Row

# For each job. The results themselves come first, so this much of the disk stays free.
REPRODUCER_BYTES = 2 << 30
DISK_RESERVE_BYTES = 1 << 30
_SCRIPT = "reproduce.py"
# For each framework, the files of a reproducer and their originals.
_KITS = {
    "": {_SCRIPT: _SCRIPT, "shrink.py": "shrink.py"},
    MINDSPORE: {_SCRIPT: "reproduce_mindspore.py"},
}


@dataclass(frozen=True)
class ArtifactWriter:
    folder: str  # The job's.
    stamp: str
    rank: int = 0
    error_data: bool = False

    def reproducer_for(self, call: Call, row: Row) -> Path:
        """An operator has one for its warnings and one for its errors."""
        name = f"{_file_name(call.operator)}.{row.status.value}"
        return Path(f"reproducers_{self.stamp}", name, _SCRIPT)

    def write_reproducer(self, call: Call, row: Row, fault: Fault | None) -> None:
        target = Path(self.folder, self.reproducer_for(call, row)).parent
        size = sum(len(t.data) for t in leaves([call.inputs, call.incoming]) if t is not None)
        used = sum(file.stat().st_size for file in target.parent.glob("[!.]*/call.*"))
        if used + size > REPRODUCER_BYTES:
            raise NotKept(f"it would take this job's reproducers over {REPRODUCER_BYTES >> 30} GiB")
        with self._room(target.parent, size):
            draft = Path(tempfile.mkdtemp(prefix=".", dir=target.parent))
            try:
                if call.framework == MINDSPORE:
                    saved_call.save_mindspore(call, fault, row.message, draft / "call.npz")
                else:
                    torch.save(saved_call.pack(call, fault, row.message), draft / "call.pt")
                for name, source in _KITS[call.framework].items():
                    shutil.copyfile(Path(__file__).with_name("kit") / source, draft / name)
                for file in draft.iterdir():
                    file.chmod(0o600)
                with suppress(OSError):  # Another worker was quicker.
                    draft.rename(target)
            finally:
                shutil.rmtree(draft, ignore_errors=True)

    def write_error_data(self, call: Call) -> None:
        """Use msprobe's names, and a JSON file for the facts that those leave out."""
        site, stem = call.site, f"{_file_name(call.site.api)}.{call.site.direction}"
        parts: dict[str, list[Any]] = {"input": [], "output.device": [], "output.bench": []}
        given = [call.args, list(call.kwargs.values())]
        for leaf in leaves(given if call.incoming is None else call.incoming):
            parts["input"].append(to_torch(leaf) if isinstance(leaf, Tensor) else leaf)
        with suppress(NotJudged):
            for replay in templates.replays(call):
                parts["output.device"] += [output.actual for output in replay.outputs]
                likeliest = habits.readings(call, replay)[-1].replay
                parts["output.bench"] += likeliest.prepared().expected()
        folder = Path(self.folder, f"ut_error_data{self.stamp}")
        values = {
            f"{stem}.{part}.{at}.pt": value
            for part, group in parts.items()
            for at, value in enumerate(group)
            if isinstance(value, torch.Tensor | bool | int | float | str)
        }
        size = sum(value.nbytes for value in values.values() if isinstance(value, torch.Tensor))
        with self._room(folder, size):
            facts = _claim(folder, f"rank{self.rank}.step{site.step}", f"{stem}.json")
            facts.write_text(
                json.dumps({"operator": call.operator, "rank": self.rank, **vars(site)})
            )
            for name, value in values.items():
                (path := facts.with_name(name)).touch(0o600)
                torch.save(value.clone() if isinstance(value, torch.Tensor) else value, path)

    @contextmanager
    def _room(self, folder: Path, size: int) -> Iterator[None]:
        try:
            Path(self.folder).mkdir(exist_ok=True)
            if shutil.disk_usage(self.folder).free - size < DISK_RESERVE_BYTES:
                raise NotKept(f"the disk would have under {DISK_RESERVE_BYTES >> 30} GiB left")
            folder.mkdir(0o700, exist_ok=True)
            yield
        except OSError as error:
            raise NotKept(f"it could not be written: {error.strerror}") from None


def _file_name(text: str) -> str:
    """Names come from the wire. One that had to be changed gets a digest, to stay distinct."""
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
