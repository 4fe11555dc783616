"""Whole jobs whose numbers go wrong, and the events that the server reports for them."""

import math
import sys
import uuid

import pytest
import torch

from probe_agent import Agent
from tests.online import poisoned_ranks
from tests.support.poisoned import Network, at, nan, train
from tests.support.processes import free_port, run, script


def told(results, *keys):
    (event,) = results.summary["events"]
    return tuple(event[key] for key in keys)


@pytest.fixture
def events_of(shared_server):
    def check(job, **options):
        name = uuid.uuid4().hex
        with Agent(shared_server.address, shared_server.tls, job_id=name, **options):
            job()
        return shared_server.job(name)

    return check


@pytest.fixture(scope="module")
def ranks(shared_server):
    prefix = uuid.uuid4().hex
    launch = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    job = ["-m", poisoned_ranks.__name__, shared_server.address, shared_server.tls, prefix]
    process = run("python", "-m", "torch.distributed.run", *launch, *job)
    assert process.returncode == 0 and "Traceback" not in process.stderr, process.stderr
    assert "a NaN or infinity in step" in process.stderr
    return lambda case: shared_server.job(f"{prefix}-{case}")


@pytest.mark.parametrize(
    ("case", "phase", "module"),
    [
        ("ddp-in_data", "input", "Network"),
        ("ddp-in_backward", "backward", "layers.1"),
        ("views-in_backward", "backward", "layers.1"),
        ("fsdp-in_forward", "forward", "layers.1"),
        ("fsdp-in_backward", "backward", "layers.1"),
    ],
)
def test_the_rank_where_it_began_is_named(ranks, case, phase, module):
    results = ranks(case)
    assert told(results, "step", "rank", "ranks") == (poisoned_ranks.STEP, 1, [0, 1])
    assert told(results, "phase", "module") == (phase, module)
    norms = [results.summary["watch"]["ranks"][rank]["gradient_norm"] for rank in "01"]
    assert norms[0][2] != norms[1][2], "they were read before the ranks mixed them"
    assert norms[0][poisoned_ranks.STEP] > 0 and norms[1][poisoned_ranks.STEP] == "nan"


def test_a_nan_that_no_rank_had_before_the_sum_is_the_collectives(ranks):
    expected = (poisoned_ranks.STEP, 1, "collective")
    assert told(ranks("ddp-in_collective"), "step", "rank", "cause") == expected


def test_the_command_of_an_event_finds_the_cast_that_overflowed(shared_server, tmp_path):
    job = script(
        tmp_path,
        """
        from tests.support.poisoned import Network, at, train

        model = Network()
        train(model, 15, at(11, model.layers[1], "in_forward", lambda x: (x * 1e6).half().float()))
        """,
    )
    _, results = shared_server.check(job, "--budget", 0.001, env={"PYTHONPATH": "."})
    assert told(results, "step", "phase", "module", "operator") == (11, "forward", "layers.1", None)
    assert results.summary["answer"]["status"] == 0
    (command,) = told(results, "command")
    program, *flags = command.split()
    assert flags[-3:] == ["--", sys.executable, str(job)]
    name = uuid.uuid4().hex
    assert run(program, "--job-id", name, *flags, env={"PYTHONPATH": "."}).returncode == 0
    expected = (11, "aten._to_copy.default", "arithmetic")
    assert told(shared_server.job(name), "step", "operator", "cause") == expected


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_kernel_that_makes_a_nan_in_backward_is_named(events_of):
    model, armed = Network(), []

    def mm(a, b):
        product = torch.mm(a, b, out=a.new_empty(0))
        return product.fill_(math.nan) if armed and armed.pop() else product

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm", mm, "CPU")
        results = events_of(
            lambda: train(model, 4, lambda step, batch: armed.append(step == 2)), coverage="all"
        )
    expected = (2, "backward", "head", "aten.mm.default", "kernel")
    assert told(results, "step", "phase", "module", "operator", "cause") == expected


def test_the_call_of_the_optimizer_that_made_a_nan_is_named(events_of):
    model = Network(depth=1)
    optimizer = torch.optim.Adam(model.parameters())

    def spoil(step, batch):
        if step == 2:
            optimizer.state[model.head.bias]["exp_avg_sq"].fill_(-1e9)

    results = events_of(lambda: train(model, 4, spoil, optimizer), coverage="all")
    expected = (2, "optimizer", "aten.sqrt.default", "arithmetic")
    assert told(results, "step", "phase", "operator", "cause") == expected


def test_a_spike_in_the_data_is_an_event(events_of):
    model = Network()
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    results = events_of(
        lambda: train(model, 50, lambda step, batch: step == 40 and batch.mul_(100), optimizer)
    )
    assert told(results, "kind", "step", "phase", "cause") == ("spike", 40, "input", "input")


@pytest.mark.parametrize(("change", "kind"), [(nan, "non_finite"), (lambda x: x * 1e4, "spike")])
def test_a_serving_jobs_outputs_are_watched(events_of, change, kind):
    model = Network()

    @torch.inference_mode()
    def serve():
        for request in range(60):
            at(45, model.layers[2], "in_forward", change)(request, None)
            model(torch.randn(8, 16))

    assert told(events_of(serve), "kind", "phase", "module") == (kind, "forward", "layers.2")
