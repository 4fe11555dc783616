import subprocess
import sys
import uuid

import pytest

from tests.mindspore.conftest import JOBS
from tests.support.processes import ENVIRONMENT

GAPS = {
    "jitted": "compiled graphs",
    "bytecode": "compiled graphs",
    "graph_mode": "compiled graphs",
    "cell_in_a_thread": "another thread",
    "product_in_a_thread": "another thread",
    "failed_read": "failed to read",
    "healthy": "",
}


@pytest.mark.parametrize("name", GAPS)
def test_what_is_not_seen_is_a_gap_with_one_line(worker, shared_server, name):
    server, job, gap = shared_server, uuid.uuid4().hex, GAPS[name]
    options = {"server": server.address, "tls_path": server.tls, "coverage": "all", "job_id": job}
    assert worker("unseen.is_complete", options, name) == (not gap)
    assert worker.said.count("the check is incomplete") == bool(gap) and gap in worker.said
    assert server.job(job).summary["answer"]["status"] == (3 if gap else 0)


def test_a_named_kernel_is_a_gap(worker, shared_server):
    server, job = shared_server, uuid.uuid4().hex
    options = {"server": server.address, "tls_path": server.tls, "job_id": job, "kernel": "ops.f"}
    assert not worker("unseen.is_complete", options, "healthy")
    answer = server.job(job).summary["answer"]
    assert answer["status"] == 3 and "--kernel is only for PyTorch" in answer["gaps"][0]


def test_the_first_thread_to_run_a_model_begins_the_task(worker):
    assert worker("unseen.first_in_a_thread") == 1


@pytest.mark.parametrize("where", ["beside torch", "in a forked child"])
def test_a_failure_to_begin_at_the_first_call_spares_the_job(python, shared_server, where):
    server, job = shared_server, uuid.uuid4().hex
    command = [sys.executable, JOBS / "late_failure.py", where, server.address, server.tls, job]
    ended = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT, timeout=120)
    assert (ended.returncode, ended.stdout) == (0, "[2.0] False\n"), ended.stderr
    assert "runs unchecked: the agent failed with TypeError" in ended.stderr
