"""The gate's own copies of the host's calls are just those that Python makes."""

import os
import signal
import threading

import pytest
import torch

from probe_agent.online.sidecar_client import SidecarClient
from probe_agent.pytorch.online import gate_build
from probe_agent.pytorch.online.capture import Capture
from probe_agent.pytorch.online.host_calls import HostCalls
from probe_proto import codec, stream
from tests.support import decoder_job


@pytest.fixture
def sent(checked, gate, monkeypatch):
    """Return a function that gives the calls of a job, and how many of them the gate took."""
    if gate is None:
        pytest.skip("the native part could not be built")
    calls, ended, end = [], [], HostCalls.end

    def keep(sidecar, record, flags, rest=()):
        data = b"".join([*record, *sidecar._store.copies(rest)])
        split = stream.PREFIX.size + stream.PREFIX.unpack_from(data)[0]
        if codec.outline(header := data[stream.PREFIX.size : split])[0] == "call":
            calls.append(codec.decode(header, data[split:]))

    monkeypatch.setattr(SidecarClient, "_enqueue", keep)
    monkeypatch.setattr(HostCalls, "end", lambda *given: (ended.append(1), end(*given))[1])

    def run(job, native=True):
        monkeypatch.setenv(gate_build.SWITCH, str(int(native)))
        del calls[:], ended[:]
        with checked():
            torch.manual_seed(0)
            job()
        return list(calls), len(ended)

    return run


def assert_alike(sent, job):
    """Return the share of the calls that the gate took. An operator's first is never among them."""
    sent(job)
    (calls, taken), (expected, none) = sent(job), sent(job, native=False)
    assert none == 0 and len(calls) == len(expected)
    for call, twin in zip(calls, expected, strict=True):
        assert repr(call) == repr(twin)
        assert [*map(bytes, codec.encode(call)[1])] == [*map(bytes, codec.encode(twin)[1])]
    return taken / len(calls)


def test_a_training_step(sent):
    def job():
        torch.use_deterministic_algorithms(True)  # It fills new memory.
        try:
            decoder_job.train(2)
        finally:
            torch.use_deterministic_algorithms(False)

    assert assert_alike(sent, job) > 0.8


def odd_calls():
    x = torch.arange(24.0).view(2, 3, 4)
    x[:, ::2, 1:] * x[0, 0, 1:].expand(2, 2, 3), x.permute(2, 0, 1) + 2, x.unfold(2, 2, 1) - 0.5
    x[:0].sum(0), x.sum(), x.sum((0, -1), keepdim=True, dtype=torch.float64), x > True
    x.add(x, alpha=-(2**40)), x.div(3, rounding_mode="floor"), x.sort(descending=True)
    torch.cat([x, x[:1], x[:0]]), x.half().clone(memory_format=torch.contiguous_format)
    torch.add(x, 1, out=torch.empty(0)), x.clone().mul_(x), x.clone()[0].neg_()
    torch._foreach_add_([x.clone(), x.clone()], [x, x]), x.nan_to_num(float("inf"))
    torch.nn.functional.layer_norm(x, [4]), torch.full([2], 3, dtype=torch.int8, device="cpu")
    # The gate leaves these results to Python.
    torch.complex(x, x).abs(), torch.fft.rfft(x), x.to_sparse(), torch.ones(10 << 20)
    torch.ops.aten._native_batch_norm_legit(x, None, None, torch.ones(3), torch.ones(3), 1, 0.1, 1)


def test_views_constants_and_results_of_every_kind(sent):
    assert assert_alike(sent, odd_calls) > 0.8


def test_a_kernel_that_writes_its_input(sent):
    def kernel(x):
        x.numpy()[1] += 1
        return x.clone()

    def job():
        torch.ones(4).sinh(), torch.ones(4, 2)[:, 0].sinh()

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("sinh", kernel, "CPU")
        assert assert_alike(sent, job) == 1
        assert [list(call.writes) for call in sent(job)[0]] == [[], [0], [], [0]]


def test_the_jobs_exceptions_pass_and_checking_goes_on(sent, monkeypatch):
    x, send = torch.ones(2, 3), HostCalls._send

    def interrupted(*given):
        monkeypatch.setattr(HostCalls, "_send", send)
        os.kill(os.getpid(), signal.SIGINT)
        send(*given)

    def job():
        x.mm(x.T)
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            x.mm(x)
        monkeypatch.setattr(HostCalls, "_send", interrupted)
        with pytest.raises(KeyboardInterrupt):
            x.mm(x.T)
        x.T.mm(x)

    calls, taken = sent(job)
    assert [call.result.shape for call in calls] == [(2, 2), (3, 3)] and taken >= 3


def test_memory_that_is_replaced_while_a_call_is_labelled_is_not_read(sent, monkeypatch):
    x, begin = torch.zeros(1 << 20), HostCalls.begin

    def swapping(*given):  # As a signal handler or another thread may.
        monkeypatch.setattr(HostCalls, "begin", begin)
        x.data = torch.ones(3)
        return begin(*given)

    def job():
        x.neg()
        monkeypatch.setattr(HostCalls, "begin", swapping)
        x.neg()

    (given,) = sent(job)[0][-1].args
    assert (given.shape, bytes(given.data)) == ((3,), torch.ones(3).numpy().tobytes())


def test_a_call_that_outlasts_its_sidecar_is_not_taken_for_another_threads(sent, monkeypatch):
    first_began, second_began, first_ended = (threading.Event() for _ in range(3))

    def kernel(x):
        if len(x) > 1:
            began, awaited = (
                (first_began, second_began) if len(x) == 2 else (second_began, first_ended)
            )
            began.set()
            assert awaited.wait(60)
        return x.clone()

    def first():
        torch.ones(2).sinh()
        first_ended.set()

    def job():
        torch.ones(1).sinh()
        (thread := threading.Thread(target=first)).start()
        assert first_began.wait(60)
        monkeypatch.setenv("RANK", "1")
        Capture.running()._join()
        torch.full([3], 7.0).sinh()
        thread.join()

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("sinh", kernel, "CPU")
        calls = [call for call in sent(job)[0] if "sinh" in call.operator]
    assert [(call.site.api, call.result.shape) for call in calls[1:]] == [("Tensor.sinh.2", (3,))]


def test_threads_take_turns_with_the_store(checked):
    def work(size):
        x = torch.rand(size, size)
        for _ in range(100):
            x = x.mm(x).tanh()

    with checked() as agent:
        threads = [threading.Thread(target=work, args=[size]) for size in (30, 70, 110)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    counts = agent.results.summary["counts"]
    assert (counts["error"], counts["lost"], counts["skip"]) == (0, 0, 0) and counts["pass"] >= 600
