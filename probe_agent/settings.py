"""What the user asked for, whether by flags, by keywords or in config.json."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from probe_agent.runtime import identity, kernel_names, log
from probe_agent.runtime.call_filter import read_scope
from probe_agent.runtime.folders import writable_folder
from probe_proto import config
from probe_proto.address import Address, parse_address, parse_host, parse_port
from probe_proto.errors import UsageError
from probe_proto.indices import Indices
from probe_proto.messages import DEFAULT_PORT
from probe_proto.tls_folder import require_files

COVERAGES = ("sample", "all", "off")
RING_BYTES = 64 << 20  # The part of `memory_mib` that the job shares with its sidecar.
_LEAST_BUDGET = 0.001
_SIZES_MIB = {"memory_mib": (RING_BYTES >> 20) + 8, "spool_mib": 0}  # The least of each.
UNITS = ("kernel", "api")
# How the launcher hands the settings to the processes of its job.
SETTINGS_VARIABLE = "PROBE_AGENT_SETTINGS"
# Set by `--as-msprobe`. It holds the launcher's flags, for the debuggers that the job makes.
AS_MSPROBE_VARIABLE = "PROBE_AGENT_AS_MSPROBE"
# Names a file, by its absolute path, where the sidecar leaves the counts of its verdicts.
OUTCOME_VARIABLE = "PROBE_AGENT_OUTCOME"


class Coverage(NamedTuple):
    """The settings that can change while the job runs."""

    calls: str
    budget: float  # Percent of the job's time.

    def packed(self) -> int:
        """Return one word, which two processes can share without a lock."""
        return round(self.budget * 1e6) * len(COVERAGES) + COVERAGES.index(self.calls)

    @classmethod
    def unpacked(cls, word: int) -> Coverage:
        millionths, index = divmod(word, len(COVERAGES))
        return cls(COVERAGES[index], millionths / 1e6)


@dataclass(frozen=True)
class Settings:
    """The checked settings of the online check, as the job and its sidecar both get them."""

    server: Address  # Empty if calls go through `nfs_path`.
    tls_path: str  # Empty for plaintext.
    spool: str
    ranks: Indices = field(default_factory=Indices)
    steps: Indices = field(default_factory=Indices)
    coverage: str = "sample"
    budget: float = 1.0
    unit: str = "kernel"
    watch: bool = True
    scope: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()  # That bypass the dispatcher, as `--kernel` names them.
    job_id: str = ""
    launch_id: str = ""
    nfs_path: str = ""
    memory_mib: int = 256  # For each rank, the ring included.
    spool_mib: int = 32 << 10
    invocation: tuple[str, ...] = ()  # As `Hello` has it.
    wants_verdicts: bool = False  # Each output's, for the doctor.
    temporary: str = ""  # As it was at the start. The job may choose another folder later.

    @property
    def common_folder(self) -> str:
        """Where the job's processes and their sidecars leave files for each other.

        Another node, to which only the variables were passed, lacks the launcher's folder.
        """
        folders = os.environ.get(log.LAUNCH_FOLDER, ""), self.temporary
        return next(filter(os.path.isdir, folders), "/tmp")

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Settings:
        values = json.loads(text)
        values["server"] = Address(**values["server"])
        for key in ("ranks", "steps"):
            values[key] = Indices(tuple(map(tuple, values[key]["ranges"])))
        for key in ("scope", "names", "kernels", "invocation"):
            values[key] = tuple(values.get(key, ()))
        return cls(**values)


def resolve(options: Mapping[str, Any], as_flags: bool = False) -> Settings:
    """Check `options`, which are `Agent`'s keywords, and fill the gaps from their `config`."""

    def spell(key: str) -> str:
        return f"--{key.replace('_', '-')}" if as_flags else key

    given = {key: value for key, value in options.items() if value is not None}
    values = _from_config(given["config"]) if "config" in given else {}
    _choose_transport(values, given, spell)
    for key, least in _SIZES_MIB.items():
        if key in given:
            values[key] = config.parse_count(given[key], spell(key), least, 1 << 30)
    for key in ("ranks", "steps"):
        if key in given:
            values[key] = Indices.parse(given[key], spell(key))
    if "unit" in given:
        values["unit"] = config.parse_choice(given["unit"], UNITS, spell("unit"))
    if "kernel" in given:
        values["kernels"] = kernel_names.checked(given["kernel"], spell("kernel"))
    if given.get("no_watch"):
        values["watch"] = False
    changes = coverage_changes(given, spell)
    if "calls" in changes:
        values["coverage"] = changes.pop("calls")
    values.update(changes)
    values["job_id"] = identity.as_text(str(given.get("job_id", "")))
    if len(values["job_id"]) > 200 or not values["job_id"].isprintable():
        raise UsageError(f"{spell('job_id')} must be printable text of at most 200 characters")

    launch_id = given.get("launch_id") or identity.new_id()
    if "spool" in given:
        spool = writable_folder(_absolute(given["spool"], spell("spool")), spell("spool"))
    else:
        spool = os.path.join(tempfile.gettempdir(), f"probe-spool-{launch_id}")
    if spool == values.get("nfs_path"):
        raise UsageError(f"{spell('spool')} is the shared folder; give it one on a local disk")
    with contextlib.suppress(FileNotFoundError):
        values["temporary"] = tempfile.gettempdir()
    return Settings(spool=spool, launch_id=launch_id, **values)


def read(file: config.Section) -> Settings:
    """Return the settings of config.json, under the flags of `--as-msprobe`. Raises UsageError."""
    flags = debugger_flags()
    return resolve({**flags, "config": file}, as_flags=bool(flags))


def for_debuggers(flags: Mapping[str, Any]) -> str:
    """Check the launcher's flags, and return them for `AS_MSPROBE_VARIABLE`. Raises UsageError."""
    given = {key: value for key, value in flags.items() if value not in (None, False)}
    given.pop("config", None)
    # The job's config.json may name the server and the TLS folder, so neither is needed yet.
    resolve({"server": "localhost", "insecure": not given.get("tls_path"), **given}, as_flags=True)
    for key in given.keys() & {"tls_path", "spool", "nfs_path"}:
        given[key] = _absolute(given[key], key)
    return json.dumps(given)


def debugger_flags() -> dict[str, Any]:
    """Return the launcher's flags under `--as-msprobe`, with `launch_id`. Otherwise nothing."""
    flags: dict[str, Any] = json.loads(os.environ.get(AS_MSPROBE_VARIABLE) or "{}")
    return flags


def coverage_changes(given: Mapping[str, Any], spell: Callable[[str], str]) -> dict[str, Any]:
    """Return the fields of a `Coverage` that the options `coverage` and `budget` set."""
    changes: dict[str, Any] = {}
    if given.get("budget") is not None:
        changes = {"calls": "sample", "budget": _percent(given["budget"], spell("budget"))}
    if given.get("coverage") is not None:
        changes["calls"] = config.parse_choice(given["coverage"], COVERAGES, spell("coverage"))
    return changes


def _percent(value: object, name: str) -> float:
    with contextlib.suppress(ValueError):
        number = float(str(value).strip().rstrip("%\uff05").replace(",", "."))
        if _LEAST_BUDGET <= number <= 100:
            return number
    raise UsageError(
        f"{name} is {value!r}; give a percentage of the job's time from {_LEAST_BUDGET} to 100, "
        "like 1 or 0.5, or set the coverage to off"
    )


def _choose_transport(
    values: dict[str, Any], given: Mapping[str, Any], spell: Callable[[str], str]
) -> None:
    """Put the way to the server into `values`. As in msprobe, a shared folder replaces TLS."""
    insecure_in_file, shared_in_file = values.pop("insecure", False), values.pop("nfs_path", "")
    if "server" in given:
        values["server"], shared_in_file = parse_address(given["server"], spell("server")), ""
    if shared := given.get("nfs_path") or shared_in_file:
        shared = writable_folder(_absolute(shared, spell("nfs_path")), spell("nfs_path"))
        values.update(server=Address("", 0), tls_path="", nfs_path=shared)
        return
    if "server" not in values:
        raise UsageError(
            f"no server is named; give {spell('server')} as HOST[:PORT], or host in config.json"
        )
    if given.get("tls_path") and given.get("insecure"):
        raise UsageError(f"{spell('tls_path')} and {spell('insecure')} conflict; give one")
    if given.get("insecure") or (insecure_in_file and not given.get("tls_path")):
        values["tls_path"] = ""
    elif folder := given.get("tls_path") or values.get("tls_path"):
        values["tls_path"] = _absolute(folder, spell("tls_path"))
        require_files(Path(values["tls_path"]), "client")
    else:
        insecure = '"insecure": true' if "config" in given else spell("insecure")
        raise UsageError(
            f"the job's tensors would travel unencrypted; give {spell('tls_path')} a folder made "
            f"by `probe certs`, or accept plaintext with {insecure}"
        )


def _from_config(file: config.Section | str | os.PathLike[str]) -> dict[str, Any]:
    root = file if isinstance(file, config.Section) else config.load(file)
    online = root.section("tensor")
    for remark in (*root.remarks(), *online.remarks()):
        log.say(remark)
    if root.choice("task", config.TASKS, "tensor") != "tensor" or not online.flag("online_run_ut"):
        raise UsageError(
            f'{root.path} does not ask for the online check; set "task": "tensor", and '
            '"online_run_ut": true in the "tensor" section'
        )
    level = root.choice("level", ("L0", "L1", "L2", "mix", "debug"), "L1")
    if level in ("L2", "debug"):
        raise UsageError(f"{root.where('level')} has no online check; choose L0, L1 or mix")
    for section, key, asks in (
        (root, "level", level == "L0"),
        (root, "risk_level", str(root.get("risk_level", "all")).lower() != "all"),
        (online, "data_mode", str(online.get("data_mode") or ["all"]).lower() != "['all']"),
    ):
        if asks:
            log.say(f"{section.where(key)} is for dumps; choose calls with scope and list")
    values = {
        "ranks": root.indices("rank"),
        "steps": root.indices("step"),
        "coverage": "all",
        "scope": read_scope(online, "check"),
        "names": online.names("list"),
        "tls_path": online.text("tls_path", "./"),
        "nfs_path": online.text("nfs_path"),
        "insecure": online.flag("insecure") or root.flag("insecure"),
    }
    if not values["nfs_path"] and (host := online.text("host")):
        port = parse_port(online.get("port", DEFAULT_PORT), online.where("port"))
        values["server"] = Address(parse_host(host, online.where("host")), port)
    return values


def _absolute(path: object, name: str) -> str:
    """Return an absolute path, since the job may change its working folder later."""
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise UsageError(f"{name} is {path!r}; give the path of a folder")
    return os.path.abspath(os.path.expanduser(os.fspath(path)))
