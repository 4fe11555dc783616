"""A server that runs out of memory skips the call, and never blames the device."""

import pytest
import torch

from probe_proto import codec
from probe_server.replay import skip_reasons
from probe_server.replay.replay import Replay
from probe_server.verdict.allowance.noise import RoundingNoise
from probe_server.verdict.judge import judge
from probe_server.verdict.outcome import Method
from probe_server.workers import replay_handler
from tests.support.recorder import record, rows_of


def exhaust(*arguments):
    torch.empty(1 << 60, dtype=torch.uint8)


def norm(edit=lambda outputs: None):
    def device(operator, args, kwargs):
        edit(outputs := operator(*args, **kwargs))
        return outputs

    x, weight = torch.randn(40, 100), torch.randn(100)
    return record(lambda: torch.native_layer_norm(x, [100], weight, weight, 1e-5), device)[0]


@pytest.mark.parametrize("step", ["_slice_of", "_arithmetic_step"])
def test_trials_that_do_not_fit_convict_nobody(step, monkeypatch):
    call = norm()
    monkeypatch.setattr(RoundingNoise, step, exhaust)
    assert [(row.status, row.message) for row in rows_of(call)] == [
        ("SKIP", skip_reasons.OUT_OF_MEMORY)
    ]


def test_a_same_precision_replay_that_does_not_fit_convicts_nobody(monkeypatch):
    x = torch.full((4,), 0.1)
    (call,) = record(lambda: x == 0.1)  # True only if the scalar is rounded first.
    monkeypatch.setattr(Replay, "_on", exhaust)
    assert [(row.status, row.message) for row in rows_of(call)] == [
        ("SKIP", skip_reasons.OUT_OF_MEMORY)
    ]


def test_a_fault_that_needs_no_trial_is_still_told(monkeypatch):
    call = norm(lambda outputs: outputs[2][3].fill_(torch.nan))
    monkeypatch.setattr(RoundingNoise, "_slice_of", exhaust)
    first, _, last = rows_of(call)
    assert (first.status, first.message, last.status) == (
        "SKIP",
        skip_reasons.OUT_OF_MEMORY,
        "error",
    )


def test_a_call_that_fits_only_in_blocks_is_not_refused(monkeypatch):
    x = torch.randn(100, 100).bfloat16()
    header, buffers = codec.encode(*record(x.neg))
    monkeypatch.setattr("probe_server.replay.tiling.grid.LARGE", 16_000)
    rows = replay_handler._rows(
        header, b"".join(buffers), 79_000, lambda call: judge(call, Method())
    )
    assert [row.status for row in rows] == ["pass"]
