"""Ranks and job ids, as launchers and schedulers leave them in the environment."""

import pytest

from probe_agent.runtime import identity


def variables(text):
    return dict(word.split("=") for word in text.split())


def job(text):
    return identity.find_job("", "made", variables(text)).name


@pytest.mark.parametrize(
    ("environment", "rank", "size"),
    [
        ("", 0, 0),
        ("SLURM_PROCID=3 RANK=1 WORLD_SIZE=2", 1, 2),
        ("RANK=-1 RANK_ID=2 RANK_SIZE=8", 2, 8),
        ("RANK=3 WORLD_SIZE=1", 3, 0),
        ("OMPI_COMM_WORLD_RANK=4 SLURM_PROCID=0", 4, 0),
        ("PMI_RANK=2 PMI_SIZE=4 SLURM_PROCID=0", 2, 4),
        ("PMIX_RANK=5", 5, 0),
        ("SLURM_PROCID=0 SLURM_NTASKS=8", 0, 0),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=8", 1, 8),
    ],
)
def test_rank(environment, rank, size):
    found = identity.rank_from_environment(variables(environment))
    assert (found.number, found.world_size) == (rank, size)


@pytest.mark.parametrize(
    ("given", "environment", "expected"),
    [
        ("mine", "SLURM_JOB_ID=7", ("mine", True)),
        ("", "SLURM_JOB_ID=7", ("7", True)),
        ("", "TORCHELASTIC_RUN_ID=x", ("x", True)),
        ("", "TORCHELASTIC_RUN_ID=none MASTER_ADDR=a MASTER_PORT=1", ("a-1", True)),
        ("", "PBS_JOBID=\udce8\udcae\udcad", ("训", True)),
        ("", "", ("made", False)),
    ],
)
def test_job(given, environment, expected):
    assert identity.find_job(given, "made", variables(environment)) == expected


LOOPBACK = "MASTER_ADDR=localhost MASTER_PORT=29500"
TORCHRUN = f"{LOOPBACK} TORCHELASTIC_RUN_ID=none LOCAL_WORLD_SIZE=2"
ERRORS = "TORCHELASTIC_ERROR_FILE=/tmp/torchelastic_{}/none_x/attempt_{}/{}/error.json"
SLURM = "SLURM_JOB_ID=7 SLURM_STEP_ID={} SLURM_STEP_NUM_TASKS={}"


@pytest.mark.parametrize(
    ("one", "other"),
    [
        [f"{TORCHRUN} WORLD_SIZE=2 {ERRORS.format('a', *place)}" for place in [(0, 0), (1, 1)]],
        [f"{TORCHRUN} WORLD_SIZE=4 {ERRORS.format(node, 0, 0)}" for node in "ab"],
        [f"{SLURM.format(step, 1)} {TORCHRUN} WORLD_SIZE=4" for step in (0, 1)],
        [f"{SLURM.format(0, 2)} {more}" for more in ("", LOOPBACK)],
        [f"PBS_JOBID=7 MASTER_PORT=1 MASTER_ADDR={host}" for host in ("localhost", "node0")],
    ],
    ids=["restarts", "nodes", "a step for each node", "a late rendezvous", "two spellings"],
)
def test_the_processes_of_one_run_share_an_id(one, other):
    assert job(one) == job(other) != "made"


@pytest.mark.parametrize(
    ("one", "other"),
    [
        [f"{TORCHRUN} WORLD_SIZE=2 {ERRORS.format(run, 0, 0)}" for run in "ab"],
        [SLURM.format(step, 2) for step in (0, 1)],
        [f"{SLURM.format(step, 1)} {TORCHRUN} WORLD_SIZE=2" for step in (0, 1)],
        [f"SLURM_JOB_ID=7 TORCHELASTIC_RUN_ID={run}" for run in "ab"],
    ],
    ids=["torchruns", "steps", "steps of one task", "torchruns in a batch script"],
)
def test_other_runs_have_other_ids(one, other):
    assert job(one) != job(other)


def test_a_loopback_address_is_each_hosts_own(monkeypatch):
    here = job(LOOPBACK)
    monkeypatch.setattr(identity.os, "readlink", lambda path: "net:[1]")
    assert here.startswith("localhost-29500") and job(LOOPBACK) != here
