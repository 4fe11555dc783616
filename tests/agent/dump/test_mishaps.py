import os
import resource
import signal
import tracemalloc
from types import SimpleNamespace

import torch

from probe_agent.dump.folder import Folder
from tests.support.processes import run, script


def test_a_killed_job_leaves_readable_files(dumps, tmp_path):
    job = """
        import os, torch
        from probe_agent.pytorch import PrecisionDebugger
        PrecisionDebugger("config.json").start()
        torch.ones(2).sin()
        if not os.fork():
            torch.ones(2).tan()
            raise SystemExit
        os.wait()
        torch.ones(2).cos()
        os.kill(os.getpid(), 9)
    """
    dumps.configure("tensor")
    assert run("python", script(tmp_path, job), cwd=tmp_path).returncode == -signal.SIGKILL
    dump = dumps.read()
    assert list(dump["data"]) == ["Tensor.sin.0.forward", "Tensor.cos.0.forward"]
    assert not dump["complete"] and dumps.read("stack") == dumps.read("construct") == {}


def test_a_write_that_fails_halfway_ends_only_the_dump(dumps):
    limits, x = resource.getrlimit(resource.RLIMIT_FSIZE), torch.zeros(1)

    def job():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
        try:
            for _ in range(20):
                x.add_(1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert 0 < len(dumps.run(job)) < 20 and x.item() == 20
    assert not dumps.read()["complete"] and "cannot write" in dumps.read()["problem"]


def test_the_last_of_the_disk_is_left_to_the_job(dumps, monkeypatch, capfd):
    disk = SimpleNamespace(f_blocks=1000, f_bavail=51, f_frsize=1 << 20)
    monkeypatch.setattr(os, "fstatvfs", lambda descriptor: disk)
    data = dumps.run(lambda: (torch.ones(2).sin(), torch.ones(2 << 20).cos()), "tensor")
    assert list(data) == ["Tensor.sin.0.forward"]
    assert "left to the job" in dumps.read()["problem"] and "goes on" in capfd.readouterr().err


def test_a_link_is_not_followed(dumps, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    dumps.path.mkdir()
    (dumps.path / "step0").symlink_to(elsewhere)
    assert dumps.run(torch.ones(2).sin) == {} and not any(elsewhere.iterdir())


def test_two_claims_to_one_rank_stay_apart(dumps):
    folders = [Folder(str(dumps.path), 0, 0, {}, tensors=False) for _ in range(2)]
    assert [os.path.basename(folder.path) for folder in folders] == ["rank0", f"proc{os.getpid()}"]
    for folder in folders:
        folder.close()


def test_the_writer_keeps_nothing_of_what_it_wrote(dumps):
    folder = Folder(str(dumps.path), 0, 0, {}, tensors=False)
    tracemalloc.start()
    for number in range(10_000):
        folder.add(f"Torch.add.{number}.forward", {"output": []}, ("frame",))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    folder.flush({})
    folder.close()
    assert peak < 300_000
    stacked = [name for names, _ in dumps.read("stack").values() for name in names]
    assert stacked == list(dumps.read()["data"]) and len(stacked) == 10_000


def test_a_module_is_dumped_once_after_the_job_wraps_our_wrapper(dumps, monkeypatch):
    model = torch.nn.Sequential(torch.nn.Identity())
    monkeypatch.setattr(torch.nn.Module, "_call_impl", torch.nn.Module._call_impl)
    debugger = dumps.debugger(level="L0")
    debugger.start(model)
    ours = torch.nn.Module._call_impl
    torch.nn.Module._call_impl = lambda *args, **kwargs: ours(*args, **kwargs)
    debugger.stop()
    debugger.start(model)
    model(torch.ones(1))
    debugger.stop()
    assert list(dumps.read()["data"]) == ["Module.0.Identity.forward.0"]
