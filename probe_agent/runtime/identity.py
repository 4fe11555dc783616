"""Which rank of which job a process is, as far as its environment tells."""

import contextlib
import hashlib
import os
import re
import socket
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from probe_agent.runtime import lineage, log
from probe_agent.runtime.lineage import Role

# Each rank's variable, and those that give the number of such ranks. SLURM_NTASKS is not among
# them, because a batch script has it too, whatever it runs.
_RANK_VARIABLES = {
    "RANK": ("WORLD_SIZE",),
    "RANK_ID": ("RANK_SIZE", "MS_WORKER_NUM"),
    "OMPI_COMM_WORLD_RANK": ("OMPI_COMM_WORLD_SIZE",),
    "PMI_RANK": ("PMI_SIZE",),
    "PMIX_RANK": ("SLURM_STEP_NUM_TASKS",),
    "SLURM_PROCID": ("SLURM_STEP_NUM_TASKS",),
}
_SCHEDULER_VARIABLES = (
    "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "OMPI_MCA_ess_base_jobid", "PMIX_NAMESPACE",
)  # fmt: skip
_RENDEZVOUS_VARIABLES = (("MASTER_ADDR", "MASTER_PORT"), ("MS_SCHED_HOST", "MS_SCHED_PORT"))
_THIS_HOST = re.compile(r"localhost(\.localdomain)?|127(\.\d+){3}|0\.0\.0\.0|\[?::1?\]?")
_LONGEST_ID = 200


class Rank(NamedTuple):
    """A process's number in its job, and how sure that is."""

    number: int
    # False while a process group may still say otherwise, as in a child of `mp.spawn`.
    certain: bool
    world_size: int = 0  # 0 if it is not known.
    in_group: bool = False  # Whether a process group of its own says so.


class Job(NamedTuple):
    """The name under which the server groups the ranks of a run."""

    name: str
    shared: bool  # Whether the other machines of the run arrive at the same name.


def rank_from_environment(environment: Mapping[str, str] = os.environ) -> Rank:
    for variable, sizes in _RANK_VARIABLES.items():
        if (number := _count(environment, variable)) is not None:
            size = next(filter(None, (_count(environment, name) for name in sizes)), 0)
            return Rank(number, variable in ("RANK", "RANK_ID"), size if size > number else 0)
    return Rank(0, certain=False)


def rank_without_group() -> Rank:
    """Return the rank of a process that has no process group.

    A variable that a child has only inherited tells of its parent, and often of a whole node.
    """
    rank = rank_from_environment()
    if lineage.role() is Role.MAIN:
        return rank
    if rank.certain and not lineage.is_inherited(
        "RANK" if _count(os.environ, "RANK") is not None else "RANK_ID"
    ):
        return rank
    number = None if "TORCHELASTIC_RUN_ID" in os.environ else lineage.number()
    return Rank(rank.number if number is None else number, certain=False)


def find_job(given: str, made_up: str, environment: Mapping[str, str] = os.environ) -> Job:
    """Prefer the user's id. Otherwise join the scheduler's and the rendezvous's."""
    if given:
        return Job(given, shared=True)
    scheduled = next(filter(None, map(environment.get, _SCHEDULER_VARIABLES)), "")
    if step := _slurm_step(environment):
        scheduled += f"-step{step}"
        if (_count(environment, "SLURM_STEP_NUM_TASKS") or 0) > 1:
            return Job(as_text(scheduled), shared=True)
    name = "-".join(filter(None, [scheduled, _rendezvous(environment, bool(scheduled))]))
    return Job(as_text(name)[:_LONGEST_ID], shared=True) if name else Job(made_up, shared=False)


def will_be_restarted(environment: Mapping[str, str] = os.environ) -> bool:
    """Tell whether torchrun starts this rank again if it fails."""
    used, allowed = (
        _count(environment, f"TORCHELASTIC_{name}") for name in ("RESTART_COUNT", "MAX_RESTARTS")
    )
    return used is not None and allowed is not None and used < allowed


def launchers_command() -> int:
    """Return the id of the launcher's process, or 0 if there is none on this machine."""
    # The folder is missing on another node, to which only the variables were passed.
    is_here = os.path.isdir(os.environ.get(log.LAUNCH_FOLDER, ""))
    return (_count(os.environ, log.COMMAND) or 0) if is_here else 0


def command_that_goes_on() -> int:
    """Return the id of the launcher's process, if it may yet start more ranks. Otherwise 0."""
    command = launchers_command()
    is_torchrun = command == os.getppid() and "TORCHELASTIC_RUN_ID" in os.environ
    return command if not is_torchrun and os.getpid() not in (command, 1) else 0


def new_id() -> str:
    """Return a unique name that sorts by time. It leaves the job's random generators alone."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"


def siblings_id() -> str:
    """Return a name that the children of one `multiprocessing` parent all arrive at."""
    return f"spawned-{_digest(lineage.family_secret().hex())}"


def as_text(name: str) -> str:
    """Decode the UTF-8 that an ASCII locale leaves undecoded in arguments and variables."""
    with contextlib.suppress(UnicodeEncodeError):
        return name.encode(errors="surrogateescape").decode(errors="replace")
    return name


def _slurm_step(environment: Mapping[str, str]) -> str:
    """Return the step's id, unless the run is wider, as when each node has an `srun` of its own."""
    tasks = _count(environment, "SLURM_STEP_NUM_TASKS")
    per_task = _count(environment, "LOCAL_WORLD_SIZE") or 1
    is_wider = tasks and tasks * per_task < (_count(environment, "WORLD_SIZE") or 0)
    in_slurm = environment.get("SLURM_JOB_ID")
    return environment.get("SLURM_STEP_ID", "") if in_slurm and not is_wider else ""


def _rendezvous(environment: Mapping[str, str], scheduled: bool) -> str:
    if (run := environment.get("TORCHELASTIC_RUN_ID", "none")) not in ("", "none"):
        return run
    on_one_node = environment.get("LOCAL_WORLD_SIZE") == environment.get("WORLD_SIZE")
    # <torchrun's own temporary folder>/attempt_<n>/<local rank>/error.json
    folders = Path(environment.get("TORCHELASTIC_ERROR_FILE", "")).parents
    if on_one_node and len(folders) > 3:
        return f"torchrun-{_digest(socket.gethostname(), str(folders[2]))}"
    for host_variable, port_variable in _RENDEZVOUS_VARIABLES:
        host, port = environment.get(host_variable), environment.get(port_variable)
        if not (host and port):
            continue
        if scheduled:  # The nodes may each spell the host in their own way.
            return port
        return f"{host}-{port}-{_network()}" if _THIS_HOST.fullmatch(host) else f"{host}-{port}"
    return ""


def _network() -> str:
    """Return a name for the processes that share this one's loopback address."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return _digest(boot, os.readlink("/proc/self/ns/net"))
    return _digest(socket.gethostname())


def _digest(*parts: str) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:8]


def _count(environment: Mapping[str, str], variable: str) -> int | None:
    value = environment.get(variable, "").strip()
    return int(value) if value.isdecimal() and len(value) < 10 else None
