"""The cause of an event, from real calls and a watch's anomaly."""

import numpy as np
import pytest
import torch

from tests.server.report.ranks import (
    FIRST,
    GRADIENT,
    INPUT,
    LOSS,
    OWN,
    REDUCED,
    SECOND,
    UPDATE,
    Job,
    anomaly,
    reading,
)

NAN, INF = torch.nan, torch.inf
UPPER = torch.ones(8, 8, dtype=torch.bool).triu(1)


def planted(operator, value, nth=0):
    """Return a device on which one call of `operator` has `value` in its first element."""
    calls = []

    def device(running, args, kwargs):
        result = running(*args, **kwargs)
        if str(running) == operator and len(calls.append(1) or calls) == nth + 1:
            result.detach().numpy().flat[0] = value
        return result

    return device


def outside(forward=1.0, backward=1.0):
    """Return a function that multiplies a row where no hook sees it."""

    def scaled(tensor, factor):
        values = tensor.detach().numpy().copy()
        values[0] *= np.float32(factor)
        return torch.from_numpy(values)

    class Extension(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return scaled(x, forward)

        @staticmethod
        def backward(context, gradient):
            return scaled(gradient, backward)

    return Extension.apply


def harmless(x):
    """Masks, and a NaN that is replaced."""
    x = x.masked_fill(UPPER, -INF).softmax(-1) + x
    x = (x + torch.full((8, 8), -INF).triu(1)).softmax(-1) + x
    return x + (x.detach() - 100).sqrt().nan_to_num(0.0) + x.detach().clamp(-INF, INF)


class Training:
    def __init__(self, rank):
        self.rank = rank
        self.weights = [torch.randn(8, 8, requires_grad=True) for _ in range(2)]
        self.batch, self.target = torch.randn(8, 8), torch.randn(8, 8)

    def step(self, step, second=torch.clone, batch=1.0, target=1.0, rate=1e-3, **options):
        rank, (a, b) = self.rank, self.weights
        x, y = self.batch * batch, self.target * target
        with rank.step(step, **options):
            x = rank.inside("first", lambda: harmless(x @ a))
            x = rank.inside("second", lambda: second(x * 2) @ b)
            (x - y).square().mean().backward()
            with torch.no_grad():
                for weight in self.weights:
                    weight.sub_(weight.grad / (1 / rate if rate else 0.0))
                    weight.grad = None


def facts(event):
    return event.cause, event.operator, event.phase, event.module


def overflow(x):
    return (x * 1e6).half().float()


def negative_overflow(x):
    return (x.abs() * -1e9).half().float()


def no_row_is_visible(x):
    return x.masked_fill(torch.ones(8, 8, dtype=torch.bool), -INF).softmax(-1)


def unselected_root(x):
    return torch.where(x > 0, x.sqrt(), 0)


CASES = {
    "a cast overflows": (
        {"second": overflow}, SECOND,
        ("arithmetic", "aten._to_copy.default", "forward", "second"), "float16 ends at 65504",
    ),
    "only downwards": (
        {"second": negative_overflow}, SECOND,
        ("arithmetic", "aten._to_copy.default", "forward", "second"), "reaches -",
    ),
    "beyond float64 too": (
        {"second": lambda x: (x * 100).exp()}, SECOND,
        ("arithmetic", "aten.exp.default", "forward", "second"), "float32 ends at",
    ),
    "a logarithm": (
        {"second": torch.log}, SECOND,
        ("arithmetic", "aten.log.default", "forward", "second"), "invalid",
    ),
    "a row is all masked": (
        {"second": no_row_is_visible}, SECOND,
        ("arithmetic", "aten._softmax.default", "forward", "second"), "a mask's -inf",
    ),
    "a NaN is hidden until backward": (
        {"second": unselected_root}, OWN,
        ("arithmetic", "aten.sqrt.default", "forward", "second"), "invalid",
    ),
    "a kernel in forward": (
        {"device": lambda: planted("aten.mm.default", NAN, 1)}, SECOND,
        ("kernel", "aten.mm.default", "forward", "second"), "1 NaN in 64 values",
    ),
    "a kernel in backward": (
        {"device": lambda: planted("aten.mm.default", INF, 3)}, GRADIENT,
        ("kernel", "aten.mm.default", "backward", "second"), "1 infinity",
    ),
    "the batch": ({"batch": NAN}, INPUT, ("input", "aten.mm.default", "input", "first"), "data"),
    "the target": ({"target": NAN}, LOSS, ("input", "aten.sub.Tensor", "input", None), "data"),
    "a constant": (
        {"second": lambda x: x * INF}, SECOND,
        ("input", "aten.mul.Tensor", "forward", "second"), "given inf",
    ),
    "the update": (
        {"rate": 0}, UPDATE, ("arithmetic", "aten.div.Tensor", "optimizer", "first"), "1/0",
    ),
    "an extension's forward": (
        {"second": outside(forward=NAN)}, SECOND,
        ("unseen", None, "forward", "second"), "after aten.mul.Tensor",
    ),
    "an extension's backward": (
        {"second": outside(backward=NAN)}, GRADIENT,
        ("unseen", None, "backward", "second"), "before aten.mul.Tensor",
    ),
}  # fmt: skip


def wrong_step(training, case, **options):
    options |= CASES[case][0]
    training.step(1, **options | ({"device": options["device"]()} if "device" in options else {}))


@pytest.mark.parametrize("case", CASES)
def test_the_cause_is_found_among_masks_and_a_harmless_nan(case):
    _, first, expected, words = CASES[case]
    job = Job(restarts=len(case) % 2)
    training = Training(rank := job.ranks[0])
    training.step(0)
    wrong_step(training, case)
    training.step(2)
    readings = [reading(0), reading(1, NAN), reading(2, NAN)]
    rank.watch(anomaly(1, first), anomaly(2, FIRST), readings=readings)
    (event,) = job.finish().events
    assert (facts(event), event.step, event.last_step, event.command) == (expected, 1, 2, None)
    assert words in event.message and event.trail_first == first and len(job.said) == 1


@pytest.mark.parametrize("case", sorted(CASES.keys() - {"a constant", "the update"}))
def test_with_no_watch_the_calls_alone_show_it(case):
    job = Job()
    training = Training(job.ranks[0])
    training.step(0)
    wrong_step(training, case)
    training.step(2)
    (event,) = job.finish().events
    assert (facts(event)[:3], event.step, event.last_step) == (CASES[case][2][:3], 1, 2)


def test_masks_and_absorbed_values_are_no_event_even_with_no_watch():
    job = Job()
    Training(rank := job.ranks[0]).step(0)
    cache = torch.full((4, 8), NAN)  # As `empty` may leave it.
    with rank.step(1):
        torch.full((3,), INF).minimum(torch.ones(3))
        torch.zeros(3).log()
        cache.index_copy_(0, torch.tensor([0]), torch.ones(1, 8))
    summary = job.finish()
    assert summary.events == []
    assert summary.watch.ranks["0"].unwatched == {"the agent sent no reading": 2}


@pytest.mark.parametrize("readings", [[], [reading(0, gradient_norm=INF, overflow_expected=True)]])
def test_a_scalers_overflow_is_no_event(readings):
    job, weight = Job(), torch.ones(8, requires_grad=True)
    with job.ranks[0].step(0):
        ((weight.half() * 2).float().sum() * 2.0**20).backward()
    job.ranks[0].watch(readings=readings)
    summary = job.finish()
    assert weight.grad.isinf().all() and summary.events == []
    assert summary.watch.ranks["0"].gradient_norm == [None] * len(readings)


def test_a_call_outside_the_model_is_not_placed_in_the_module_that_it_reached():
    job, x = Job(), torch.zeros(4, requires_grad=True)
    with (rank := job.ranks[0]).step(0):
        rank.inside("second", torch.neg, x).pow(2).sum().sqrt().backward()
    places = [("backward", "", "input_gradient"), ("backward", "Net", "intermediate_gradient")]
    rank.watch(anomaly(0, 1, places=places))
    (event,) = job.finish().events
    assert facts(event) == ("arithmetic", "aten.div.Tensor", "backward", None)


def test_an_eps_that_float16_loses_is_pointed_out():
    job, weight = Job(), torch.zeros(4, dtype=torch.float16, requires_grad=True)
    with (rank := job.ranks[0]).step(0):
        rank.inside("first", torch.square, weight).sum().backward()
        torch.optim.Adam([weight]).step()
    rank.watch(anomaly(0, UPDATE))
    (event,) = job.finish().events
    assert facts(event) == ("arithmetic", "aten.addcdiv_.default", "optimizer", "first")
    assert "Adam's 1e-8 is 0" in event.message


def test_a_second_forward_pass_with_no_module_is_not_taken_for_an_update():
    job, x = Job(), torch.full((4,), 1e30, requires_grad=True)
    with job.ranks[0].step(0):
        x.sum().backward()
        torch.linalg.vector_norm(x).backward()
    job.ranks[0].watch(anomaly(0, LOSS, INF))
    (event,) = job.finish().events
    assert facts(event) == ("arithmetic", "aten.linalg_vector_norm.default", "forward", None)


@pytest.mark.parametrize(("left_out", "cause"), [("nothing", "unseen"), ("sum", "unknown")])
def test_a_gradient_of_nans_is_an_event_in_a_job_with_no_module(left_out, cause):
    job, weight = Job(), torch.randn(8, 8, requires_grad=True)
    with job.ranks[0].step(0, takes=lambda call: left_out not in call.operator):
        outside(backward=NAN)(torch.ones(8, 8) @ weight).sum().backward()
    (event,) = job.finish().events
    assert (event.cause, event.operator, bool(event.command)) == (cause, None, cause == "unknown")


def test_a_reading_of_the_loss_alone_does_not_clear_backward():
    job = Job()
    Training(job.ranks[0]).step(0, second=outside(backward=NAN))
    job.ranks[0].watch(readings=[reading(0, gradient_norm=None)])
    (event,) = job.summary().events
    assert event.cause == "unseen" and "aten.mm" in event.after and "aten.mul" in event.before


@pytest.mark.parametrize(
    ("case", "left_out", "first", "cause"),
    [
        ("a kernel in forward", "mean", SECOND, "kernel"),
        ("a kernel in forward", "mean", FIRST, "unknown"),
        ("a cast overflows", "mean", SECOND, "arithmetic"),
        ("a cast overflows", "_to_copy", SECOND, "unknown"),
        ("a logarithm", "log", SECOND, "unknown"),
        ("an extension's forward", "nan_to_num", FIRST, "unknown"),
        ("an extension's backward", "mean", GRADIENT, "unknown"),
    ],
)
def test_a_sample_names_only_what_it_can_show(case, left_out, first, cause):
    job = Job()
    wrong_step(Training(job.ranks[0]), case, takes=lambda call: left_out not in call.operator)
    job.ranks[0].watch(anomaly(1, first))
    (event,) = job.finish().events
    assert (event.cause, event.operator is None) == (cause, cause == "unknown")
    assert ("--coverage all --steps 0-1" in (event.command or "")) == (cause == "unknown")


@pytest.mark.parametrize(("first", "cause"), [(SECOND, "arithmetic"), (FIRST, "unknown")])
def test_the_next_step_names_the_call_if_it_goes_wrong_at_the_same_place(first, cause):
    job = Job()
    job.ranks[0].watch(anomaly(0, first), readings=[reading(0, NAN)])
    wrong_step(Training(job.ranks[0]), "a logarithm")
    job.ranks[0].watch(anomaly(1, SECOND), readings=[reading(1, NAN)])
    (event,) = job.finish().events
    assert (event.step, event.cause) == (0, cause)
    assert ("aten.log" in job.said[-1]) == (event.command is None) == (cause != "unknown")


def test_an_anomaly_waits_for_the_end_of_its_step():
    job = Job(restarts=True)
    rank = job.ranks[0]

    def tell():
        rank.watch(anomaly(1, SECOND), readings=[reading(1, NAN)])
        assert [event.step for event in job.summary().events] == [1]

    wrong_step(Training(rank), "a logarithm", before_end=tell)
    assert [event.cause for event in job.summary().events] == ["arithmetic"] and len(job.said) == 1


@pytest.mark.parametrize("late", [False, True])
def test_a_spoilt_parameter_leads_back_to_the_update_before(late):
    job = Job()
    training = Training(rank := job.ranks[0])
    training.step(0, rate=0)
    rank.watch(readings=[reading(0)])
    training.step(1)
    rank.watch(anomaly(0, UPDATE) if late else anomaly(1, FIRST), readings=[reading(1, NAN)])
    (event,) = job.finish().events
    assert (event.step, event.last_step) == (0, 1)
    assert facts(event)[:3] == ("arithmetic", "aten.div.Tensor", "optimizer")


SPIKES = {
    "a kernel": (
        {"device": planted("aten.mm.default", 1e6, 1)}, SECOND, "kernel", "aten.mm.default",
    ),
    "a factor": ({"second": lambda x: x * 1e4}, SECOND, "arithmetic", "aten.mul.Tensor"),
    "the batch": ({"batch": 1e4}, INPUT, "input", "aten.mm.default"),
    "the target": ({"target": 1e4}, LOSS, "input", "aten.sub.Tensor"),
    "an extension": ({"second": outside(forward=1e4)}, SECOND, "unseen", None),
}  # fmt: skip


@pytest.mark.parametrize("case", SPIKES)
def test_a_spike_is_traced_by_the_step_before(case):
    options, first, *expected = SPIKES[case]
    job = Job()
    training = Training(rank := job.ranks[0])
    training.step(0, second=outside() if case == "an extension" else lambda x: x * 1.0)
    training.step(1, **{"second": lambda x: x * 1.0} | options)
    rank.watch(anomaly(1, first, 1e4))
    (event,) = job.finish().events
    assert [event.kind, event.step, event.cause, event.operator] == ["spike", 1, *expected]


def test_a_spike_with_no_step_before_it_asks_for_one():
    job = Job()
    Training(job.ranks[0]).step(5, second=lambda x: x * 1e4)
    job.ranks[0].watch(anomaly(5, SECOND, 1e4))
    (event,) = job.finish().events
    assert event.cause == "unknown" and "--steps 4-5" in event.command


def test_the_rank_whose_call_made_it_comes_before_those_that_saw_it_as_early():
    job = Job(ranks=3)
    Training(job.ranks[0]).step(1, second=outside(forward=NAN))
    wrong_step(Training(job.ranks[2]), "a logarithm")
    for rank, first in zip(job.ranks, (SECOND, REDUCED, SECOND), strict=True):
        rank.watch(anomaly(1, first))
    (event,) = job.finish().events
    assert (event.rank, event.operator, event.ranks) == (2, "aten.log.default", [0, 1, 2])
