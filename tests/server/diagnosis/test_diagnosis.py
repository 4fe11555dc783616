"""Each kind of fault gets its diagnosis, and a reproducer that tells it from an honest kernel."""

import json
import runpy
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from probe_proto.call import Call, Site
from probe_server.diagnosis import Destination, patterns, reproducer
from probe_server.diagnosis.diagnose import judge_and_diagnose
from probe_server.replay import skip_reasons
from probe_server.verdict.outcome import Method
from tests.support.recorder import record, record_apis

aten = torch.ops.aten


class Device(TorchDispatchMode):
    def __init__(self, operator, kernel):
        super().__init__()
        self.operator, self.kernel = operator, kernel

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return (self.kernel if func is self.operator else func)(*args, **(kwargs or {}))


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def edited(operator, edit):
    def kernel(*args, **kwargs):
        edit(result := operator(*args, **kwargs))
        return result

    return kernel


def flip_a_bit(result):
    result.view(torch.int32)[3, 5] ^= 1 << 24


def truncating(a, b):
    return ((a.float() * b.float()).view(torch.int32) & -65536).view(torch.float32).bfloat16()


def spilling(view, value):
    view.as_strided([1], [1], view.storage_offset() + view.shape[1]).fill_(value)
    return view.fill_(value)


def second_is_sinh(tensors):
    tensors[0].exp_()
    tensors[1].sinh_()


def through(dtype):
    return lambda a, b: a.to(dtype).float() @ b.to(dtype).float()


def matrices():
    return normal(24, 40), normal(40, 48)


def vector():
    return (normal(8, 64),)


MM, SILU = aten.mm.default, aten.silu.default
FAULTS = {
    "0.5% too large throughout": (SILU, vector, lambda x: SILU(x) * 1.005),
    "3% too small throughout": (
        SILU, lambda: [normal(64, 64).bfloat16()], lambda x: SILU(x.float()).mul(0.97).to(x)),
    "2 times the right value throughout": (MM, matrices, lambda a, b: a @ b * 2),
    "only the last column": (MM, matrices, edited(MM, lambda r: r[:, -1].add_(1))),
    "only the last 8 rows": (MM, matrices, edited(MM, lambda r: r[16:].zero_())),
    "only columns 16 to 31": (MM, matrices, edited(MM, lambda r: r[:, 16:32].neg_())),
    "one flipped bit (bit 24)": (MM, matrices, edited(MM, flip_a_bit)),
    "a single element is wrong": (MM, matrices, edited(MM, lambda r: r[3, 5].add_(0.37))),
    "as if computed in bfloat16": (SILU, vector, lambda x: SILU(x.bfloat16()).float()),
    "as if its inputs were rounded to float16": (MM, matrices, through(torch.float16)),
    "the output was never written": (aten.mul_.Tensor, lambda: (normal(99), 0.5), lambda x, _: x),
    "the output is all zeros": (SILU, vector, torch.zeros_like),
    "as if argument `alpha` were ignored": (
        aten.add.Tensor, lambda: (normal(99), normal(99), {"alpha": 3}), lambda a, b, alpha: a + b),
    "as if a strided input were read as contiguous": (
        aten.neg.default, lambda: [normal(8, 18)[:, 9:]], lambda x: -x.as_strided([8, 9], [9, 1])),
    "one element is NaN where the result is finite": (
        SILU, vector, edited(SILU, lambda r: r[1, 1].fill_(torch.nan))),
    "it gives finite values where the result is NaN or infinite": (
        aten.log.default, vector, lambda x: x.log().nan_to_num()),
    "truncated instead of rounded": (
        aten.mul.Tensor, lambda: normal(2, 40, 40, dtype=torch.bfloat16), truncating),
    "it overwrites its input `self`": (SILU, vector, lambda x: functional.silu(x, True).clone()),
    "it writes outside its output": (aten.fill_.Scalar, lambda: (normal(4, 8)[:, :4], 2), spilling),
    "wrong dtype: torch.float16, expected torch.float32": (SILU, vector, lambda x: SILU(x).half()),
    "wrong shape: (1, 8, 64), expected (8, 64)": (SILU, vector, lambda x: SILU(x)[None]),
}  # fmt: skip
# No sentence fits these, so none may be given.
MURKY = {
    "another formula": (SILU, vector, torch.relu),
    "noise": (SILU, vector, lambda x: SILU(x) * (1 + x.mul(1e4).sin() / 100)),
    "wrong indices": (aten.argmax.default, lambda: (normal(20, 9), 1), torch.argmin),
    "another law": (aten.uniform_.default, lambda: [normal(5000)], lambda x: x.uniform_().sqrt_()),
    "aliased": (aten.sub.Tensor, lambda: [(x := normal(99))[1:], x[:-1]], lambda a, b: a.cos()),
    "foreach": (aten._foreach_exp_.default, lambda: [[normal(50), normal(60)]], second_is_sinh),
}  # fmt: skip


def faulty_call(operator, make, kernel):
    args = list(make())
    kwargs = args.pop() if isinstance(args[-1], dict) else {}
    (call,) = record(lambda: operator(*args, **kwargs), lambda _, a, k: kernel(*a, **k))
    return call


def inquire(call, folder, **options):
    return judge_and_diagnose(call, Method(), Destination(str(folder), "1", **options))[0].insight


@contextmanager
def arguments(*flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["reproduce.py", *map(str, flags)])
        yield


def reproduce(script, *flags):
    with arguments(*flags):
        return runpy.run_path(str(script))["main"]()


@pytest.mark.parametrize("name", [*FAULTS, *MURKY])
def test_diagnosis_and_reproducer(name, tmp_path):
    operator, _, kernel = fault = {**FAULTS, **MURKY}[name]
    insight = inquire(faulty_call(*fault), tmp_path)
    assert insight["diagnosis"] == (name if name in FAULTS else "")
    script = tmp_path / insight["reproducer"]
    assert reproduce(script) == 0
    with Device(operator, kernel):
        assert reproduce(script) == 1
    assert not any(
        path.stat().st_mode & 0o077 for path in (script.parent, *script.parent.iterdir())
    )


@pytest.mark.parametrize(("error", "logged"), [(KeyError, 1), (MemoryError, 0)])
def test_a_bug_in_the_diagnosis_is_logged_once(tmp_path, monkeypatch, capsys, error, logged):
    monkeypatch.setattr(skip_reasons, "_logged", set())
    monkeypatch.setattr(patterns, "diagnose", Mock(side_effect=error))
    call = faulty_call(*FAULTS["only the last column"])
    for _ in range(2):
        (row,) = judge_and_diagnose(call, Method(), Destination(str(tmp_path), "1"))
        assert row.status == "error"
        assert row.insight.keys() == {"case", "inputs", "map", "reproducer"}
    assert capsys.readouterr().err.count("could not be diagnosed") == logged


@pytest.mark.parametrize("training", [False, True])
def test_a_batch_norm_that_lacks_the_other_modes_statistics(tmp_path, training):
    x, weight = normal(8, 4, 6).requires_grad_(), normal(4)
    running = (None, None) if training else (normal(4), normal(4).abs())

    def device(operator, args, kwargs):
        (results := operator(*args, **kwargs))[0].mul_(1.05)
        return results

    gradient = normal(8, 4, 6)
    calls = record(
        lambda: functional.batch_norm(x, *running, weight, None, training).backward(gradient),
        device,
    )
    calls += record(lambda: aten._native_batch_norm_legit(x, None, None, True, 0.1, 1e-5), device)
    out = {name: torch.empty(0) for name in ("out", "save_mean", "save_invstd")}
    legit = aten._native_batch_norm_legit.no_stats_out
    (call,) = record(lambda: legit(x.detach(), None, None, True, 0.1, 1e-5, **out), device)
    assert "diagnosis" in inquire(call, tmp_path)
    found = [inquire(call, tmp_path)["diagnosis"] for call in calls]
    assert found == ["5% too large throughout"] * 3


def test_the_map_shows_where(tmp_path):
    drawn = inquire(faulty_call(*FAULTS["only the last column"]), tmp_path)["map"]
    assert drawn["shape"] == [24, 48] and drawn["cells"] == [[0] * 31 + [1]] * 24


def test_the_backward_of_a_whole_api(tmp_path):
    x, weight = normal(16, 8), normal(8, 8).requires_grad_()
    device = Device(MM, lambda a, b: a @ b * (2 if a.shape[1] == 16 else 1))

    def doubled():
        with device:
            functional.linear(x, weight).backward(x)

    insight = inquire(record_apis(doubled)[-1], tmp_path)
    assert insight["diagnosis"] == "2 times the right value throughout"
    assert reproduce(tmp_path / insight["reproducer"]) == 0
    with device:
        assert reproduce(tmp_path / insight["reproducer"]) == 1


def test_shrinking_keeps_what_the_fault_needs(tmp_path, monkeypatch):
    def beyond_a_tile(a, b):
        return edited(MM, lambda r: r[:, 8:].zero_())(a, b)

    script = tmp_path / inquire(faulty_call(MM, matrices, beyond_a_tile), tmp_path)["reproducer"]
    monkeypatch.chdir(script.parent)
    with Device(MM, beyond_a_tile):
        assert reproduce(script, "--shrink") == reproduce(script, "--file", "shrunk.pt") == 1
    assert reproduce(script, "--file", "shrunk.pt") == 0
    left, right = (spec["shape"] for spec in torch.load("shrunk.pt")["tensors"])
    assert left[0] * left[1] <= 4 and 8 < right[1] <= 16


def test_beyond_the_cap_it_says_why(tmp_path, monkeypatch):
    monkeypatch.setattr(reproducer, "REPRODUCER_BYTES", 100)
    insight = inquire(faulty_call(*MURKY["noise"]), tmp_path)
    assert "reproducer" not in insight and "reproducers over" in insight["no_reproducer"]


def test_error_data_keeps_every_call_inside_its_folder(tmp_path):
    call = faulty_call(*MURKY["another formula"])
    for api in ("Functional.silu.0", "Functional.silu.0", "../../x"):
        inquire(Call(**{**vars(call), "site": Site(2, api)}), tmp_path, error_data=True)
    folder, stem = tmp_path / "ut_error_data1", "Functional.silu.0.forward"
    for place in (folder, folder / "rank0.step2"):
        x, device, bench = (
            torch.load(place / f"{stem}.{part}.0.pt")
            for part in ("input", "output.device", "output.bench")
        )
        assert device.equal(x.relu()) and bench.equal(functional.silu(x.double()))
        assert json.loads((place / f"{stem}.json").read_text())["operator"] == "aten.silu.default"
    assert len(list(Path(folder).rglob("*.pt"))) == 9
