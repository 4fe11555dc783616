"""The real `Checker`'s sampling, on a job whose clock, costs and sidecar are made up.

The job reports exactly what it spends. How near an adapter's account comes to that is measured by
`benchmarks.left_on`.
"""

import itertools
import random
from collections import Counter, defaultdict
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probe_agent.online import budget, checker, sampler, scheduler, scrutiny, streaming
from probe_agent.online.budget import HEAD_START_SECONDS
from probe_agent.online.findings_log import ServerFeedback
from probe_agent.online.sidecar_client import SidecarClient
from probe_agent.runtime.identity import Rank
from probe_agent.settings import Settings
from probe_proto.address import Address
from probe_proto.call import Fate, Gauge, Site

MIB = 1 << 20


class Kernel(NamedTuple):
    operator: str
    shape: object = 0
    size: int = MIB
    layer: int = 0


def model(step, layers=8):
    body = [Kernel(op, 0, MIB, layer) for layer in range(layers) for op in ("mm", "silu", "add")]
    start_up = [Kernel("normal_")] * (step == 0)
    return [*start_up, *body, Kernel("mm", "logits", 400 * MIB), Kernel("adam")]


class Clock:
    now = 0.0

    @classmethod
    def read(cls):
        return cls.now


class Sidecar:
    """The client, its ring and its findings in one. A test sets the state of the server here."""

    def __init__(self, *arguments):
        self.findings = self
        self.in_flight, self.lag, self.room = 0, 0.0, True
        self.fates, self.gauges, self.suspects, self.found = Counter(), {}, (), ()

    def has_room(self, patience=0.0):
        return self.room

    def count(self, fate, calls=1):
        if calls:
            self.fates[fate] += calls

    def measure(self, gauge, value):
        self.gauges[gauge] = value

    def read(self):
        return ServerFeedback({operator: {} for operator in self.found})

    def send(self, kernel):
        return kernel.size

    def mark(self):
        pass

    def end_step(self, step):
        pass

    def send_watch(self, **fields):
        pass


@pytest.fixture(scope="module", autouse=True)
def made_up_surroundings():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streaming, SidecarClient.__name__, Sidecar)
        clocks = dict.fromkeys(("monotonic", "perf_counter", "time"), Clock.read)
        cpu_clocks = dict.fromkeys(("process_time", "thread_time"), lambda: 0.0)
        for module in (budget, checker, sampler, scheduler, scrutiny):
            patch.setattr(module, "time", SimpleNamespace(**clocks, **cpu_clocks))
        yield


class Job:
    """Reports to a `Checker` as an adapter does, and keeps what each step cost."""

    def __init__(self, percent=1.0, rank=0, step_seconds=1.0, hook_seconds=1e-4):
        self.step_seconds, self.hook_seconds = step_seconds, hook_seconds
        self.rerun_seconds = 0.0
        Clock.now, self.times = 1000.0, []
        self.costs, self.taken = defaultdict(float), []
        chosen = Settings(Address("host", 1), "", "", budget=percent, job_id="made-up")
        self.checker = checker.Checker(chosen, "none", lambda: Rank(rank, True))
        self.checker.join()
        self.sidecar = self.checker._sidecar

    def run(self, steps, kernels=model):
        for _ in range(steps):
            self.checker.note_training()
            for kernel in kernels(self.checker.step) if self.checker.wanted else ():
                self.call(kernel)
            Clock.now += self.step_seconds
            self.checker.begin_step(self.checker.step + 1)
        return self

    def serve(self, seconds, passes):
        """Run `passes`, which are a kind and its kernels, round and round, with no optimizer."""
        end, checker = Clock.now + seconds, self.checker
        checker.note_training()
        for kind, kernels in itertools.cycle(passes):
            if checker.step_times_out():
                checker.begin_step(checker.step + 1)
            checker.begin_pass(0, kind)
            for kernel in kernels if checker.wanted else ():
                self.call(kernel)
            Clock.now += self.step_seconds
            if Clock.now > end:
                return self

    def longest_wait(self, matches):
        """Return the most seconds between checks of such kernels, or after the last."""
        pairs = zip(self.times, self.taken, strict=True)
        times = [*(at for at, (_, kernel) in pairs if matches(kernel)), Clock.now]
        assert len(times) > 1
        return max(after - before for before, after in itertools.pairwise(times))

    def call(self, kernel):
        step, seconds = self.checker.step, self.hook_seconds
        if self.checker.decide(Site(step), (), lambda: kernel.shape, kernel.operator):
            self.taken.append((step, kernel))
            self.times.append(Clock.now)
            self.checker.send(kernel)
            if self.checker.scrutinises and kernel.operator in self.checker.scrutiny.operators:
                self.checker.scrutiny.note_call(kernel.operator, rerun=True)
                seconds += self.rerun_seconds
            seconds += 1e-4 + kernel.size * 5e-10
        Clock.now += seconds
        self.costs[step] += seconds
        self.checker.spend(seconds)

    def share(self, first_step=0):
        """Return the percent by which the steps from `first_step` on were made longer."""
        cost = sum(cost for step, cost in self.costs.items() if step >= first_step)
        return 100 * cost / ((self.checker.step - first_step) * self.step_seconds)


HEAD_START_STEPS = 66


@settings(max_examples=12)
@given(
    percent=st.sampled_from([0.3, 1, 5]),
    step_seconds=st.floats(0.3, 3),
    hook_seconds=st.floats(1e-6, 1e-4),
)
def test_a_whole_run_costs_the_head_start_and_the_budget(percent, step_seconds, hook_seconds):
    steps = round(600 / step_seconds / percent) + 120
    job = Job(percent, 0, step_seconds, hook_seconds).run(steps, lambda step: model(step, 100))
    early = sum(job.costs[step] for step in range(HEAD_START_STEPS))
    assert early < HEAD_START_SECONDS + 0.5 + HEAD_START_STEPS * step_seconds * percent / 100
    assert 0.3 * percent < job.share(HEAD_START_STEPS) < 1.15 * percent
    job.checker._publish_gauges()
    assert job.sidecar.gauges[Gauge.AGENT_MICROSECONDS] / 1e6 == pytest.approx(
        sum(job.costs.values()), rel=1e-4
    )


@pytest.mark.parametrize("step_seconds", [0.002, 0.1, 3])
def test_no_operator_waits_long_whatever_the_pace(step_seconds):
    job = Job(step_seconds=step_seconds).run(round(400 / step_seconds))
    for operator in ("mm", "silu", "add", "adam"):
        assert job.longest_wait(lambda kernel, name=operator: kernel.operator == name) < 20


def test_an_operator_of_many_shapes_waits_no_longer_than_one_of_a_single_shape():
    products = [Kernel("mm", f"shape {number}", 20 * MIB) for number in range(20)]
    others = [Kernel(f"other{number}", size=20 * MIB) for number in range(15)]
    job = Job().run(1000, lambda step: products + others)
    waits = {k.operator: job.longest_wait(lambda x, k=k: x.operator == k.operator) for k in others}
    assert job.longest_wait(lambda kernel: kernel.operator == "mm") < 1.5 * max(waits.values())
    assert {kernel for step, kernel in job.taken if step > 300} >= set(products)


def test_a_head_start_that_is_overrun_leaves_no_debt():
    weights = [Kernel(f"load{number}", size=4000 * MIB) for number in range(30)]
    job = Job().run(200, lambda step: [*weights * (step == 0), *model(step)])
    assert job.costs[0] > 10 * HEAD_START_SECONDS
    assert any(0 < step < 10 for step, _ in job.taken)


def test_a_served_model_is_checked_for_as_long_as_it_runs():
    prefill, decoding = ([Kernel("mm", name, MIB, n) for n in range(30)] for name in "pd")
    job = Job(step_seconds=0.01, hook_seconds=2e-5)
    job.serve(600, [("prefill", prefill), *[("decoding", decoding)] * 200])
    for shape in "pd":
        assert job.longest_wait(lambda kernel, shape=shape: kernel.shape == shape) < 15
    assert {kernel for step, kernel in job.taken if step > 30} == {*prefill, *decoding}
    assert job.checker.step in (58, 59, 60) and sum(job.costs.values()) < 6.6


def test_a_step_that_outlasts_many_rounds_has_a_window_in_each():
    job = Job(step_seconds=0.5).run(3)
    job.serve(300, [("batch", model(1)[:-2])])
    assert job.checker.step == 3 and job.longest_wait(lambda k: k.operator == "silu") < 10
    assert job.sidecar.gauges[Gauge.PARTIAL_STEPS]
    job.checker.begin_pass(0, "batch")
    job.checker.begin_pass(1, "update")
    assert job.checker.wanted


def test_the_first_step_takes_each_signature_once():
    job = Job().run(1)
    assert [kernel[:2] for _, kernel in job.taken] == list(dict.fromkeys(k[:2] for k in model(0)))


def test_every_layer_and_the_largest_call_are_revisited():
    job = Job().run(1000)
    assert {kernel for step, kernel in job.taken if step > 20} == set(model(1))
    assert len(job.costs) < 300


def test_ranks_sample_the_same_steps_and_begin_at_other_layers():
    """Their clocks agree, as a cluster's do. One has dearer hooks, and so fewer rounds."""
    steps = []
    for hooks in (1e-5, 1e-4):
        job = Job(hook_seconds=hooks)
        job.checker.spend = lambda seconds, spend=job.checker.spend: spend(seconds) or undo(seconds)
        steps.append(set(job.run(1000, lambda step: model(step, 100)[:-2]).costs))
    late = [{step for step in each if step > HEAD_START_STEPS} for each in steps]
    assert late[1] < late[0]
    for rank in (0, 3):
        job = Job(rank=rank).run(2, lambda step: model(step, 100))
        assert next(k.layer for step, k in job.taken if step and k.operator == "silu") == 1 + rank


def undo(seconds):
    Clock.now -= seconds


def test_an_operator_of_every_other_step_is_revisited():
    job = Job().run(1000, lambda step: [*model(step), Kernel(f"turn{step % 2}")])
    assert {"turn0", "turn1"} <= {kernel.operator for step, kernel in job.taken if step > 20}


def test_a_suspect_is_checked_more_often():
    def checks(suspects):
        job = Job()
        job.sidecar.found = suspects
        job.run(1000, lambda step: model(step, 100))
        return Counter(kernel.operator for _, kernel in job.taken)

    assert checks({"silu"})["silu"] > 1.5 * checks(())["silu"]
    assert checks({"silu"})["add"] > 100


@pytest.mark.parametrize("rerun_seconds", [0.001, 0.2])
def test_the_servers_suspect_is_checked_harder_within_bounds_and_then_given_up(rerun_seconds):
    job = Job().run(200)
    job.sidecar.suspects, job.rerun_seconds, before = ("silu",), rerun_seconds, len(job.taken)
    account, began = job.checker.scrutiny, Clock.now
    for _ in range(1000):
        job.run(1)
        assert account.spent < scrutiny.BURST_SECONDS + 0.1 * (Clock.now - began + 8) + 0.5
    taken = Counter(kernel for _, kernel in job.taken[before:] if kernel.operator == "silu")
    assert len(taken) == 8 and account.spent < scrutiny.MOST_SECONDS + 1
    assert account.spent > scrutiny.MOST_SECONDS or taken.total() > scrutiny.MOST_CALLS
    assert 0.5 < job.run(500).share(1200) < 1.2


def test_checking_harder_waits_for_verdicts_and_stops_when_the_server_says():
    job = Job().run(200)
    job.sidecar.suspects, job.sidecar.lag = ("silu", "never run"), 1.0
    spent = job.run(100).checker.scrutiny.spent
    assert 0 < spent == job.run(100).checker.scrutiny.spent
    job.sidecar.lag = 0.0
    assert spent < job.run(10).checker.scrutiny.spent
    job.sidecar.suspects = ("never run",)
    assert job.run(1).checker.scrutiny.spent == job.run(100).checker.scrutiny.spent


def test_ranks_that_hear_of_a_suspect_apart_come_to_check_it_in_the_same_steps():
    def steps(heard_at):
        job = Job(step_seconds=0.5).run(heard_at)
        job.sidecar.suspects, job.rerun_seconds = ("silu",), 0.1
        job.run(400 - heard_at)
        pairs = zip(job.times, job.taken, strict=True)
        return [at % 8 for at, (step, kernel) in pairs if step > 300 and kernel.operator == "silu"]

    for times in steps(200), steps(207):
        assert sum(at < 3 for at in times) > 0.7 * len(times) > 10


def test_dynamic_shapes_crowd_out_nothing_and_fill_no_memory(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_SIGNATURES", 500)
    draw = random.Random(0)

    def kernels(step):
        changing = [
            Kernel(op, (draw.randrange(1 << 16), 64))
            for op in ("forward", "backward")
            for _ in range(99)
        ]
        return [*changing, Kernel("adam")]

    job = Job(hook_seconds=2e-5).run(600, kernels)
    assert job.share(HEAD_START_STEPS) < 1.1
    late = Counter(kernel.operator for step, kernel in job.taken if step > 300)
    assert min(late[operator] for operator in ("forward", "backward", "adam")) > 30
    assert len(job.checker._sampler.scheduler._signatures) <= 500


def test_a_new_signature_does_not_wait_for_its_turn():
    job = Job().run(500)
    job.run(200, lambda step: [*model(step), Kernel("add", "new"), Kernel("gelu")])
    first = min(step for step in job.costs if step >= 500)
    assert (first, Kernel("gelu")) in job.taken
    steps = sorted(step for step in job.costs if step >= 500)
    assert any((step, Kernel("add", "new")) in job.taken for step in steps[:3])


@pytest.mark.parametrize(("sign", "value"), [("in_flight", 150 * MIB), ("lag", 60)])
def test_a_server_that_is_behind_gets_no_more_until_it_catches_up(sign, value):
    job = Job().run(70)
    setattr(job.sidecar, sign, value)
    assert max(job.run(250).costs) <= 70  # Step 70 had been decided.
    setattr(job.sidecar, sign, 1)
    assert max(job.run(100).costs) >= 320


@pytest.mark.parametrize(
    ("obstacle", "value", "fate"),
    [("room", False, Fate.RING_FULL), ("in_flight", 9 << 30, Fate.SERVER_BEHIND)],
)
def test_a_signature_that_was_left_is_taken_next_time(obstacle, value, fate):
    job = Job()
    before = getattr(job.sidecar, obstacle)
    for state in (value, before, before):
        setattr(job.sidecar, obstacle, state)
        job.call(Kernel("mm"))
    assert list(job.sidecar.fates) == [fate, Fate.TAKEN, Fate.REPEAT]
