"""Reruns on the CPU, in a job that is told to suspect whatever it runs."""

import itertools
from contextlib import contextmanager
from unittest import mock

import torch

from probe_agent.online.findings_log import FindingsLog
from probe_agent.online.task import current_task
from probe_proto.codec import encode
from tests.support.faulty_kernels import FAULTS, Fault, planted
from tests.support.processes import wait_for
from tests.support.recorder import record

aten = torch.ops.aten


@contextmanager
def suspecting(work):
    """Yield a list for the operators that are run again."""
    reruns, operators = [], {call.operator for call in record(work)}

    def noting(call):
        reruns.extend([call.operator] * call.rerun)
        return encode(call)

    with (
        mock.patch.object(FindingsLog, "suspects", operators),
        mock.patch("probe_proto.codec.encode", noting),
        mock.patch("probe_agent.online.scrutiny.BURST_SECONDS", 1000),
    ):
        yield reruns


def training():
    torch.manual_seed(0)
    layers = torch.nn.Conv1d(2, 4, 3), torch.nn.BatchNorm1d(4), torch.nn.Dropout(), torch.nn.RReLU()
    model = torch.nn.Sequential(*layers, torch.nn.LayerNorm(6), torch.nn.Linear(6, 3))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    batch = torch.randn(5, 2, 17)[..., 1::2]
    loss = torch.nn.functional.binary_cross_entropy(model(batch).sigmoid(), torch.rand(5, 4, 3))
    loss.backward()
    optimizer.step()
    batch[0].add_(batch[1]).mul_(batch[2, :1].clone().expand(2, -1))
    return [*model.state_dict().values(), batch, torch.get_rng_state()]


def test_reruns_change_no_result_no_random_state_no_count_and_no_name(checked):
    with checked() as plain:
        expected = training()
    with suspecting(training) as reruns, checked() as agent:
        found = training()
    assert all(map(torch.equal, expected, found))
    assert agent.results.summary["counts"] == plain.results.summary["counts"]
    names = [[row["API Name"] for row in each.results.details()] for each in (plain, agent)]
    assert names[0] == names[1] and agent.complete
    run_again = {operator.split(".")[1] for operator in reruns}
    assert {"convolution_backward", "addmm", "_foreach_addcdiv_", "mul_"} <= run_again
    assert not run_again & {"bernoulli_", "native_batch_norm", "binary_cross_entropy", "rand"}


def test_a_kernel_that_overwrites_its_input_does_so_to_the_job_only_once(checked):
    def work():
        x = torch.full([8], 16.0)
        return x.sqrt(), x

    with planted(FAULTS["input_as_scratch"]), suspecting(work) as reruns, checked():
        result, x = work()
    assert reruns and result.tolist() == x.tolist() == [4.0] * 8


def test_a_rerun_that_fails_leaves_the_job_and_its_check_alone(checked):
    calls = itertools.count()

    def only_twice(right, x):
        if next(calls) > 1:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return right(x)

    def work():
        return torch.ones(3).neg()

    with planted(Fault(aten.neg.default, only_twice)), suspecting(work), checked() as agent:
        assert work().tolist() == [-1.0] * 3
    assert next(calls) > 2 and agent.complete


def test_with_no_suspect_a_product_is_run_again_and_shows_a_rare_fault(checked):
    """No call of the job's is wrong, and the server is sent only one result for each rerun."""
    runs_of_the_call = [0]

    def wrong_in_a_later_run(right, a, b):
        result = right(a, b)
        runs_of_the_call[0] += 1
        result[0, 0] += runs_of_the_call[0] == 20
        return result

    with planted(Fault(aten.mm.default, wrong_in_a_later_run)), checked("sample") as agent:
        torch.ones(1).exp()
        wait_for(lambda: current_task().sidecar.findings.capabilities)
        agent.step()
        for size in range(2, 30):  # The first call of each signature is taken.
            runs_of_the_call[0] = 0
            assert torch.ones(size, 2).mm(torch.ones(2, 2))[0, 0] == 2
    (finding,) = agent.results.summary["findings"]
    assert (finding["count"], finding["repeats"], finding["blame"]) == (1, False, "undecided")
    assert finding["message"].startswith("when the agent ran it 32 more times")
