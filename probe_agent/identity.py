"""Which rank of which job a process is, as far as its environment tells."""

import multiprocessing
import os
import time
import uuid
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from probe_proto.messages import VERSION

if TYPE_CHECKING:
    from probe_agent.settings import Settings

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
_SCHEDULER_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "OMPI_MCA_ess_base_jobid")
_RENDEZVOUS_VARIABLES = (("MASTER_ADDR", "MASTER_PORT"), ("MS_SCHED_HOST", "MS_SCHED_PORT"))


class Rank(NamedTuple):
    number: int
    # False while a process group may still say otherwise, as in a child of `mp.spawn`.
    certain: bool
    world_size: int = 0  # 0 if it is not known.
    in_group: bool = False  # Whether a process group says so.


class Job(NamedTuple):
    name: str
    shared: bool  # Whether the other machines of the run arrive at the same name.


def rank_from_environment(environment: Mapping[str, str] = os.environ) -> Rank:
    for variable, sizes in _RANK_VARIABLES.items():
        if (number := _count(environment, variable)) is not None:
            size = next(filter(None, (_count(environment, name) for name in sizes)), 0)
            return Rank(number, variable in ("RANK", "RANK_ID"), size if size > number else 0)
    return Rank(0, certain=False)


def _count(environment: Mapping[str, str], variable: str) -> int | None:
    value = environment.get(variable, "").strip()
    return int(value) if value.isdecimal() and len(value) < 10 else None


def is_undecided(trains: bool, find_rank: Callable[[], Rank]) -> bool:
    """Whether this is a child of multiprocessing that may yet turn out to be a helper, or any rank.

    Such a child first imports the parent's script again, and learns its rank only later.
    """
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        return True
    return multiprocessing.parent_process() is not None and not trains and not find_rank().certain


def find_job(given: str, made_up: str, environment: Mapping[str, str] = os.environ) -> Job:
    """Prefer the user's id, then the scheduler's, then the rendezvous's."""
    if given:
        return Job(given, shared=True)
    for variable in _SCHEDULER_VARIABLES:
        if environment.get(variable):
            return Job(environment[variable], shared=True)
    if (run := environment.get("TORCHELASTIC_RUN_ID", "none")) not in ("", "none"):
        return Job(run, shared=True)
    for host, port in _RENDEZVOUS_VARIABLES:
        if environment.get(host) and environment.get(port):
            return Job(f"{environment[host]}-{environment[port]}", shared=True)
    return Job(made_up, shared=False)


def hello(
    settings: "Settings", rank: int, start: str, framework: str, world_size: int = 0
) -> dict[str, Any]:
    """Return the fields of the `Hello` with which a start of a rank introduces itself."""
    job = find_job(settings.job_id, settings.launch_id)
    return {
        "version": VERSION,
        "job": job.name,
        "job_is_shared": job.shared,
        "rank": rank,
        "world_size": world_size,
        "start": start,
        "framework": framework,
        "wants_verdicts": settings.wants_verdicts,
        "ranks": str(settings.ranks) if settings.ranks.ranges else "",
        "steps": str(settings.steps) if settings.steps.ranges else "",
        "coverage": settings.coverage,
        "budget": settings.budget,
    }


def will_be_restarted(environment: Mapping[str, str] = os.environ) -> bool:
    """Tell whether torchrun starts this rank again if it fails."""
    used, allowed = (
        environment.get(f"TORCHELASTIC_{name}", "") for name in ("RESTART_COUNT", "MAX_RESTARTS")
    )
    return used.isdecimal() and allowed.isdecimal() and int(used) < int(allowed)


def new_id() -> str:
    """Return a unique name that sorts by time. It leaves the job's random generators alone."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"
