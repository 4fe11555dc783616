"""The files that make MindSpore and CANN dump kernels: level `L2`. This imports no MindSpore."""

import json
import os
import re
from collections.abc import MutableMapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from probe_agent.dump import settings as dump_settings
from probe_agent.dump.settings import DumpSettings
from probe_proto import config
from probe_proto.errors import UsageError
from probe_proto.files import write_atomically
from probe_proto.indices import Indices

_CONFIG_VARIABLE = "MINDSPORE_DUMP_CONFIG"
_ACL_VARIABLE = "MS_ACL_DUMP_CFG_PATH"
_DEVICES = range(8)
_MOST_LISTED = 4096
_CALL = re.compile(r"\w+\.[\w.]+\.\d+(\.forward|\.backward)?")


@dataclass(frozen=True)
class KernelSettings:
    """What config.json asks of a dump at level `L2`."""

    dump: DumpSettings
    file_format: str

    @property
    def api(self) -> str:
        """The one call to dump, if `list` names one. Other names are of kernels or their types."""
        names = self.dump.names
        return names[0] if len(names) == 1 and _CALL.fullmatch(names[0]) else ""


def read(root: config.Section) -> KernelSettings:
    dump = dump_settings.read(root, kernels=True)
    section = root.section(dump.task)
    if dump.task == "overflow_check":
        raise UsageError(f"{root.where('level')} is L2; overflow_check needs L0, L1 or mix")
    if dump.scope:
        raise UsageError(f"{section.where('scope')} has no meaning at level L2; use list")
    if _size(dump.ranks) > _MOST_LISTED:
        raise UsageError(f"{root.where('rank')} names too many ranks; level L2 takes device ids")
    chosen = section.choice("file_format", ("npy", "bin"), "npy")
    return KernelSettings(dump, chosen if dump.task == "tensor" else "npy")


def configure(
    settings: KernelSettings, whole_graphs: bool, environment: MutableMapping[str, str] = os.environ
) -> str:
    """Write the file for this execution mode, point MindSpore to it, and return its path."""
    common = _common_settings(settings.dump)
    if not whole_graphs:
        both = {"enable": True, "trans_flag": True}
        content = {"common_dump_settings": common, "e2e_dump_settings": both}
        path = _write(settings, "kernel_kbyk_dump.json", content)
    elif environment.get("GRAPH_OP_RUN") == "1":
        raise UsageError(
            "GRAPH_OP_RUN=1 runs kernel by kernel, where the graph dump of jit_level O2 gets "
            "nothing; unset it, or choose jit_level O0 or O1"
        )
    else:
        common.update(op_debug_mode=0, file_format=settings.file_format)
        path = _write(settings, "kernel_graph_dump.json", {"common_dump_settings": common})
    environment[_CONFIG_VARIABLE] = path
    if whole_graphs and not settings.dump.names:
        environment[_ACL_VARIABLE] = path
    else:
        environment.pop(_ACL_VARIABLE, None)
    return path


def configure_api(settings: KernelSettings, rank: int | None) -> str:
    """Write the file that CANN is given for one call, and return its path."""
    dump = {
        "dump_list": [],
        "dump_path": settings.dump.path,
        "dump_mode": "all",
        "dump_op_switch": "on",
    }
    name = "kernel_config.json" if rank is None else f"kernel_config_{rank}.json"
    return _write(settings, name, {"dump": dump})


def _common_settings(dump: DumpSettings) -> dict[str, Any]:
    sides = dump.parts & {"input", "output"}
    if _size(dump.steps) > _MOST_LISTED:
        iterations = str(dump.steps).replace(",", "|")
    else:
        iterations = "|".join(map(str, sorted(set(dump.steps.listed()))))
    return {
        "dump_mode": 1 if dump.names else 0,
        "path": dump.path,
        "net_name": "Net",
        "iteration": iterations or "all",
        "saved_data": "tensor" if dump.task == "tensor" else "statistic",
        "input_output": 1 if sides == {"input"} else 2 if sides == {"output"} else 0,
        "kernels": list(dump.names),
        "support_device": sorted(set(dump.ranks.listed())) or list(_DEVICES),
    }


def _size(indices: Indices) -> int:
    return sum(last - first + 1 for first, last in indices.ranges)


def _write(settings: KernelSettings, name: str, content: object) -> str:
    """Write a file that all ranks write at once, and return its path."""
    path = Path(settings.dump.path, name)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, f"{json.dumps(content, indent=4)}\n".encode(), concurrent=True)
    except OSError as error:
        raise UsageError(
            f"cannot write {path}: {error.strerror or error}; choose another dump_path"
        ) from None
    return str(path)
