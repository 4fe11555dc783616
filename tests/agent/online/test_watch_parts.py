"""The watch's rules and accounts, on made-up numbers and a made-up clock."""

import math
import random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from probe_agent.cli import invocation
from probe_agent.online import attention
from probe_agent.online.budget import Budget
from probe_agent.online.watch import plan
from probe_agent.online.watch.judge import Judge
from probe_agent.online.watch.spikes import Series
from probe_agent.online.watch.trail import FACTOR, LOSS, Point, Trail, magnitude
from probe_agent.online.watch.watch import DEVICE_BEHIND, Watch
from probe_proto.messages import message

GRADIENT = Point("backward", "head", "parameter_gradient")
BLOCKS = [Point("forward", f"layers.{number}", "output") for number in range(3000)]


def trail_of(step, *values, dtype="float32", kind=Trail):
    """Each value is a point and its number, or its least and largest."""
    trail = kind(step, plan.BASIC)
    trail.entries = [(point, dtype, numbers[0], numbers[-1]) for point, *numbers in values]
    trail.has_backward = trail.has_update = True
    return trail


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [(-5, 3, 5), (-math.inf, 3, 3), (-3e38, 3, 3), (-1e4, 0, 0), (-9e4, 2e4, 9e4)],
)
def test_a_magnitude_leaves_out_masks_and_keeps_large_activations(low, high, expected):
    assert magnitude(low, high) == expected


@pytest.mark.parametrize("scatter", [0.02, 0.3, 1.0])
def test_a_series_own_scatter_is_no_spike_and_a_jump_beyond_it_is(scatter):
    draw, series = random.Random(1), Series(2.0)
    assert not any(series.is_spike(draw.lognormvariate(0, scatter)) for _ in range(20_000))
    assert series.is_spike(2.5 * math.exp(10 * scatter))


def test_a_series_that_has_all_but_vanished_may_jump():
    series = Series(2.0)
    assert not any(map(series.is_spike, [2.0] * 20 + [1e-6] * 200 + [1e-2]))


@pytest.mark.parametrize(
    ("losses", "steps"),
    [
        ([5.9, 4.9, 685, 13820, 32357] + [2e5] * 30, [2]),
        ([4.0] * 100 + [4 * 1.5**rise for rise in range(60)], [112]),
        ([0.0, 1e-9, 1e-3, 0.4, 3.0], []),
    ],
)
def test_a_loss_that_diverges_at_once_or_steadily_is_one_spike(losses, steps):
    judge = Judge()
    verdicts = [judge.judge(trail_of(step, (LOSS, loss))) for step, loss in enumerate(losses)]
    assert [step for step, verdict in enumerate(verdicts) if verdict.anomaly] == steps


def test_minus_infinity_is_wrong_only_where_there_was_no_mask_before():
    judge, (masked, overflowed) = Judge(), BLOCKS[:2]
    judge.judge(trail_of(0, (masked, -math.inf, 1), (overflowed, -1, 1), (LOSS, 1)))
    wrong = trail_of(1, (masked, -math.inf, 1), (overflowed, -math.inf, 1), (LOSS, math.nan))
    fields = judge.describe(judge.judge(wrong).anomaly)
    assert fields["first"] == 1 and [each["value"] for each in fields["trail"][:2]] == [
        1,
        -math.inf,
    ]


@pytest.mark.parametrize(("dtype", "is_scale"), [("float16", True), ("bfloat16", False)])
def test_a_power_of_two_is_a_loss_scale_only_with_float16(dtype, is_scale):
    trail = trail_of(0, (LOSS, 128.0), (FACTOR, 64.0), (GRADIENT, math.inf), dtype=dtype)
    verdict = Judge().judge(trail)
    assert verdict.overflow_expected == (verdict.anomaly is None) == is_scale
    assert verdict.losses == [2.0 if is_scale else 128.0]


class Sidecar:
    def __init__(self):
        self.records = []

    def has_room(self):
        return True

    def send_watch(self, **fields):
        self.records.append(message("Watch")(**fields))


def sent_for(trails):
    sidecar = Sidecar()
    watch = Watch(lambda: sidecar, lambda *anomaly: None)
    for trail in trails:
        watch.submit(trail)
        watch.end_step(trail.step)
    watch.give_up()
    watch.send()
    return sidecar.records


@given(st.lists(st.lists(st.floats(), min_size=3, max_size=3), max_size=40))
def test_any_numbers_give_a_reading_for_each_step_and_anomalies_that_point_into_their_trail(steps):
    records = sent_for(
        trail_of(step, (BLOCKS[0], -abs(size), abs(size)), (LOSS, loss), (GRADIENT, abs(norm)))
        for step, (size, loss, norm) in enumerate(steps)
    )
    assert [each.step for record in records for each in record.readings] == list(range(len(steps)))
    assert all(each.first < len(each.trail) for record in records for each in record.anomalies)


def test_what_a_job_with_ever_new_nans_sends_is_bounded():
    def trail(step):
        size = math.nan if step % 4 == 3 else 1.0
        blocks = [(point, 1.0 if point != BLOCKS[2500] else size) for point in BLOCKS]
        return trail_of(step, *blocks[: 3000 if step < 4 else 1], (LOSS, size))

    anomalies = [each for record in sent_for(map(trail, range(2000))) for each in record.anomalies]
    assert len(anomalies) == 33 and len(anomalies[0].trail) == 2000
    assert anomalies[0].trail[anomalies[0].first].module == "layers.2500"


def test_steps_whose_readings_never_come_from_the_device_are_counted():
    class Stuck(Trail):
        def has_arrived(self):
            return False

    *_, last = sent_for(trail_of(step, (LOSS, 0.0), kind=Stuck) for step in range(3))
    assert dict(last.unwatched) == {DEVICE_BEHIND: 3} and not last.readings


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in (plan, attention):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def planned(clock, step_seconds, costs, seconds=2000):
    """Return each pass's parts, and the watch's time, under a budget of 1%."""
    account, passes, spent = plan.Plan(), [], 0.0
    while clock.now < seconds:
        if clock.now > account.due_at:
            spent += sum(account.revise(0.01, trains=True))
        passes.append(parts := account.next_pass())
        for part, cost in costs.items():
            account.seconds[part] += cost * bool(part & parts or part == plan.FIXED)
        clock.now += step_seconds
    return passes, spent


COSTS = {
    plan.FIXED: 1e-4,
    plan.OUTPUTS: 2e-4,
    plan.GRADIENTS: 4e-3,
    plan.BLOCKS: 4e-3,
    plan.UPDATE: 4e-3,
}


@pytest.mark.parametrize(
    ("step_seconds", "always", "sometimes", "most_share"),
    [
        (10.0, plan.BASIC | plan.UPDATE, 0, 0.25),
        (1.2, plan.BASIC, 0, 0.75),
        (0.8, plan.OUTPUTS | plan.BLOCKS, plan.GRADIENTS, 0.75),
        (0.1, 0, plan.OUTPUTS | plan.BLOCKS, 0.25),
    ],
)
def test_it_reads_what_its_share_pays_for(clock, step_seconds, always, sometimes, most_share):
    passes, spent = planned(clock, step_seconds, COSTS)
    late = passes[-len(passes) // 4 :]
    assert all(parts & always == always for parts in passes)
    assert all(parts & plan.BASIC == plan.BASIC for parts in passes[:50])
    assert {parts & (plan.BASIC | plan.UPDATE) for parts in late} == {always, always | sometimes}
    assert spent < plan.HEAD_START_SECONDS + 1.02 * most_share * 0.01 * clock.now


def test_anomalies_draw_attention_only_while_its_account_pays(clock):
    account, taken = attention.Attention(Budget(1.0)), 0
    for _ in range(200):
        account.draw("layers.1")
        while account.is_due:
            account.begin_pass(seconds=60.0)
            assert not account.wants("layers.10") and not account.wants("")
            while account.wants("layers.1.mlp"):
                account.spent, taken = account.spent + 0.01, taken + 1
        clock.now += 2.5
    assert 7 < taken * 0.01 <= attention.MOST_SECONDS + 0.01 * clock.now + 0.1


def test_the_launchers_arguments_are_shown_without_secrets_or_the_choice_of_steps():
    flags = ["--server", "host", "--steps=1-2", "--budget", "5", "--no-watch"]
    command = [
        "env",
        "HF_TOKEN=a",
        "train",
        "--api-key",
        "b",
        "--tokenizer",
        "gpt2",
        "--steps",
        "9",
    ]
    command += ["https://me:c@hub/x", "run --password d", '{"secret": "e"}']
    assert invocation.shown([*flags, *command], command) == (
        *("--server", "host", "--no-watch", "--", "env", "HF_TOKEN=***", "train", "--api-key"),
        *("***", "--tokenizer", "gpt2", "--steps", "9", "https://***@hub/x", "run --password ***"),
        '{"secret": ***}',
    )
