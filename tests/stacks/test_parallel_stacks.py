"""The real DeepSpeed and megatron-core on two ranks. `benchmarks.parallel_stacks` tries more."""

import os

import pytest

from tests.stacks import parallel_runs

FOLDER = os.environ.get("PROBE_TEST_STACKS")
pytestmark = pytest.mark.skipif(not FOLDER, reason="needs PROBE_TEST_STACKS; see setup-stacks")
HEALTHY = ["zero2:float32", "zero3:bfloat16", "megatron_tensor:bfloat16", "megatron_data:float32"]
FAULTY = "zero3:float32:_reduce_scatter_base_"


@pytest.fixture(scope="module")
def outcomes(shared_server):
    summary, outcomes = parallel_runs.play(shared_server, FOLDER, 2, [*HEALTHY, FAULTY])
    assert summary["gaps"] == []
    return outcomes


@pytest.mark.parametrize("run", HEALTHY)
def test_training_is_clean_and_unchanged(outcomes, run):
    outcome = outcomes[run]
    assert outcome.has_same_weights and not outcome.alarms
    assert outcome.collectives("pass") and not outcome.collectives("SKIP")


def test_a_planted_fault_is_found_on_its_rank(outcomes):
    assert outcomes[FAULTY].alarms == {("c10d._reduce_scatter_base_", 1)}
