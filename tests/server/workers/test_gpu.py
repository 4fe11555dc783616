"""Replay on a device. `python_gpu` stands in for a GPU."""

import asyncio
import math
import os
import struct
from pathlib import Path

import pytest
import torch

from probe_proto.call import Call, Tensor
from probe_proto.errors import UsageError
from probe_server.commands import serve
from probe_server.limits import Limits
from probe_server.verdict.outcome import Method
from probe_server.workers.pool import ReplayPool
from probe_server.workers.process import WorkerProcess
from probe_server.workers.protocol import ReplaySettings, Reply, from_json
from tests.server.workers.pools import judge, run_with_pool
from tests.support.processes import first_on_path, script
from tests.support.wire import framed

TROUBLES = """
    import pathlib, torch
    from tests.server.workers import python_gpu

    torch.backends.cuda.matmul.allow_tf32 = True
    python_gpu.install(pathlib.Path(__file__).with_name("ran"))
"""


@pytest.fixture
def troubled_device(tmp_path, monkeypatch):
    script(tmp_path, TROUBLES, "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", first_on_path(tmp_path)["PYTHONPATH"])
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), os.pathsep)


def record(name, off=0.0):
    x, y = (
        Tensor("float32", (1,), (1,), struct.pack("<f", value), storage)
        for storage, value in enumerate([0.5, getattr(math, name)(0.5) + off])
    )
    return framed(Call(f"aten.{name}.default", args=(x,), result=y))


def test_what_the_device_cannot_replay_the_cpu_does(troubled_device, tmp_path):
    said = []
    pool = ReplayPool(1, Method(three_way=True, device="gpu:0"), Limits(), said.append)
    data = record("tanh") + record("exp") + record("exp", off=0.1) + record("sin") + record("cos")
    one, count = (Tensor("float32", (1,), (1,), struct.pack("<f", 1), n) for n in range(2))
    data += framed(Call("aten.histc.default", args=(one, 1), result=count))  # No decomposition.
    found = run_with_pool(pool, lambda: asyncio.gather(*judge(pool, data + record("tanh"))))
    due = ["pass", "pass", "error", *["pass"] * 4]
    assert [row.status for (row,) in found] == [row.three_way.status for (row,) in found] == due
    assert pool.cpu_fallbacks == {Reply.DID_NOT_FIT: 2, Reply.NO_KERNEL: 2, Reply.DEVICE_BROKE: 1}
    assert len(said) == 3 and "did not fit" in said[0]
    workers, tf32 = zip(*map(str.split, (tmp_path / "ran").read_text().splitlines()), strict=True)
    assert len(set(workers)) == 2 and set(tf32) == {"False"}  # The second after the assert.


def test_workers_take_the_devices_in_turn_and_one_that_fails_is_named(monkeypatch):
    devices, start = [], WorkerProcess.worker

    async def start_the_last(setup):
        devices.append(from_json(ReplaySettings, setup.settings).method.device)
        await (start(setup) if len(devices) == 3 else asyncio.Future())

    monkeypatch.setattr(WorkerProcess, "worker", start_the_last)
    with pytest.raises(UsageError, match=r"\(cuda:98: .+\); give fewer --workers, or another"):
        run_with_pool(ReplayPool(3, Method(device="cuda:98,cuda:99"), Limits(), print), None)
    assert devices == ["cuda:98", "cuda:99", "cuda:98"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("CUDA", "cuda:0,cuda:1,cuda:2"), ("cuda:1", "cuda:1"), ("cuda:2, 0,cuda:2", "cuda:2,cuda:0")],
)
def test_the_device_flag(monkeypatch, text, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert serve._devices(text, on_ray=False) == expected


@pytest.mark.parametrize(
    ("text", "on_ray", "remedy"),
    [
        ("cuda:0,3", False, "the last is cuda:2"),
        ("cpu,cuda:0", False, "a list like"),
        ("cuda:0", True, "Ray chooses"),
    ],
)
def test_a_bad_device_flag(monkeypatch, text, on_ray, remedy):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    with pytest.raises(UsageError, match=remedy):
        serve._devices(text, on_ray)
