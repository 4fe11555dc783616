"""The watch on the real torch_npu."""

import json
import uuid

import pytest

from tests.npu.jobs import watched
from tests.support.processes import run


@pytest.fixture(scope="module")
def job(shared_server, with_npu):
    name = uuid.uuid4().hex
    arguments = ["-m", watched.__name__, shared_server.address, shared_server.tls, name]
    process = run("python", *arguments, env=with_npu)
    assert process.returncode == 0 and "Traceback" not in process.stderr, process.stderr
    return name, json.loads(process.stdout)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_it_places_a_nan_without_a_wait_for_the_device(job, shared_server, dtype):
    name, outcomes = job
    plain, checked = outcomes[dtype]
    assert checked == plain and checked["waits"] == 0
    summary = shared_server.job(f"{name}-{dtype}").summary
    (event,) = summary["events"]
    assert (event["step"], event["phase"], event["module"]) == (5, "backward", "layers.1")
    series = summary["watch"]["ranks"]["0"]
    assert series["loss"][:6] == pytest.approx(plain["losses"], rel=1e-5)
    assert all(0.1 < norm < 100 for norm in series["gradient_norm"][:5])
    assert series["watched"] == watched.STEPS and not series["unwatched"]
