"""The budget and the rota, on a job whose clock and costs are made up."""

import random
from collections import Counter, defaultdict
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probe_agent.selection import rota
from probe_agent.selection.budget import HEAD_START_SECONDS, Budget
from probe_agent.selection.sampler import Sampler
from probe_proto.call import Fate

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


class Job:
    def __init__(self, percent=1.0, rank=0, step_seconds=1.0, hook_seconds=1e-3):
        self.now, self.step, self.in_flight, self.room = 0.0, 0, 0, True
        self.step_seconds, self.hook_seconds = step_seconds, hook_seconds
        self.budget = Budget(percent, lambda: self.now)
        self.sampler = Sampler(self.budget, rank, 192 * MIB, 32 << 30)
        self.costs, self.taken, self.fates = defaultdict(float), [], Counter()

    def has_room(self, patience=0.0):
        return self.room

    def spend(self, seconds):
        self.now += seconds
        self.costs[self.step] += seconds
        self.budget.spent += seconds
        self.sampler.note_time(seconds)

    def run(self, steps, kernels=model, suspects=()):
        for _ in range(steps):
            if self.budget.allows(self.step, False) and self.sampler.server_keeps_up(
                self.in_flight
            ):
                self.sampler.begin_visit(True, self.in_flight, suspects)
                for kernel in kernels(self.step):
                    self.call(kernel)
                self.sampler.end_visit(True)
            self.now += self.step_seconds
            self.budget.end_step()
            self.step += 1
        return self

    def call(self, kernel):
        fate = self.sampler.decide(kernel.operator, hash(kernel[:2]), self)
        self.fates[fate] += 1
        if fate is Fate.TAKEN:
            self.taken.append((self.step, kernel))
            self.sampler.note_size(kernel.size)
        self.spend(self.hook_seconds + (fate is Fate.TAKEN) * kernel.size * 5e-10)

    def share_after(self, step):
        late = sum(cost for at, cost in self.costs.items() if at >= step)
        return 100 * late / ((self.step - step) * self.step_seconds)


@settings(max_examples=12)
@given(
    percent=st.sampled_from([0.3, 1, 5]),
    step_seconds=st.floats(0.3, 3),
    hook_seconds=st.floats(1e-5, 3e-3),
)
def test_the_budget_is_held_and_used(percent, step_seconds, hook_seconds):
    job = Job(percent, 0, step_seconds, hook_seconds).run(20)
    job.run(round(600 / step_seconds / percent) + 100)
    assert 0.4 * percent < job.share_after(20) < 1.1 * percent


def test_a_quick_job_borrows_for_its_first_visits_and_pays_it_back():
    job = Job(step_seconds=0.002).run(2000, lambda step: model(step)[:-2])
    assert {step for step, kernel in job.taken if kernel.operator == "silu"} >= {64, 256, 1024}
    assert job.share_after(20) > 2
    assert job.run(60_000, lambda step: model(step)[:-2]).share_after(20) < 1.05
    assert len(Job(0.001, step_seconds=0.002).run(2000).costs) <= 4


def test_the_first_step_takes_each_signature_once():
    job = Job().run(1)
    assert [kernel[:2] for _, kernel in job.taken] == list(dict.fromkeys(k[:2] for k in model(0)))


def test_every_layer_and_the_largest_call_are_revisited():
    job = Job().run(1000)
    assert {kernel for step, kernel in job.taken if step > 20} == set(model(1))
    assert len(job.costs) < 300


def test_ranks_sample_the_same_steps_and_begin_at_other_layers():
    first, second = Job().run(3000), Job(rank=3, hook_seconds=1.03e-3).run(3000)
    slowest = sum(max(first.costs[step], second.costs[step]) for step in range(20, 3000))
    assert slowest / 2980 < 0.0135
    for rank in (0, 3):
        job = Job(rank=rank, hook_seconds=1e-5).run(60, lambda step: model(step, 100))
        assert next(k.layer for step, k in job.taken if step and k.operator == "silu") == 1 + rank


def test_an_operator_of_every_other_step_is_revisited():
    job = Job().run(1000, lambda step: [*model(step), Kernel(f"turn{step % 2}")])
    assert {"turn0", "turn1"} <= {kernel.operator for step, kernel in job.taken if step > 20}


def test_a_suspect_is_checked_more_often():
    def checks(suspects):
        job = Job().run(1000, lambda step: model(step, 100), suspects)
        return Counter(kernel.operator for _, kernel in job.taken)

    assert checks({"silu"})["silu"] > 1.5 * checks(())["silu"]
    assert checks({"silu"})["add"] > 100


def test_dynamic_shapes_crowd_out_nothing_and_fill_no_memory(monkeypatch):
    monkeypatch.setattr(rota, "MAX_SIGNATURES", 500)
    draw = random.Random(0)

    def kernels(step):
        changing = [Kernel(op, draw.random()) for op in ("forward", "backward") for _ in range(99)]
        return [*changing, Kernel("adam")]

    job = Job(hook_seconds=2e-5).run(600, kernels)
    assert job.share_after(20) < 1.05 and job.budget.spent < 0.0105 * job.now + HEAD_START_SECONDS
    late = Counter(kernel.operator for step, kernel in job.taken if step > 300)
    assert min(late[operator] for operator in ("forward", "backward", "adam")) > 30
    assert len(job.sampler.rota._signatures) <= 500


def test_a_new_signature_does_not_wait_for_its_turn():
    job = Job().run(500)
    job.run(200, lambda step: [*model(step), Kernel("add", "new"), Kernel("gelu")])
    first = min(step for step in job.costs if step >= 500)
    assert (first, Kernel("gelu")) in job.taken
    steps = sorted(step for step in job.costs if step >= 500)
    assert any((step, Kernel("add", "new")) in job.taken for step in steps[:3])


def test_a_server_that_is_behind_gets_no_more_until_it_catches_up():
    job = Job().run(20)
    job.in_flight = 150 * MIB
    assert max(job.run(300).costs) < 20
    job.in_flight = 0
    assert job.sampler.server_keeps_up(1, lag=1) and not job.sampler.server_keeps_up(1, lag=60)
    assert max(job.run(100).costs) >= 320


@pytest.mark.parametrize(
    ("obstacle", "value", "fate"),
    [("room", False, Fate.RING_FULL), ("in_flight", 9 << 30, Fate.SERVER_BEHIND)],
)
def test_a_signature_that_was_left_is_taken_next_time(obstacle, value, fate):
    job = Job()
    job.sampler.begin_visit(True, 0, ())
    before = getattr(job, obstacle)
    for state in (value, before, before):
        setattr(job, obstacle, state)
        job.call(Kernel("mm"))
    assert list(job.fates) == [fate, Fate.TAKEN, Fate.REPEAT]
