"""Ways in which the agent's hooks, patches and locks could reach into the job."""

import os
import signal
import sys
import threading
from dataclasses import dataclass

import pytest
import torch

from probe_agent import settings
from probe_agent.cli.autostart import bootstrap_variables
from probe_agent.online import gaps
from probe_agent.online.task import OnlineTask
from probe_agent.pytorch.hooks.steps import StepWatcher
from probe_agent.pytorch.online.children import Child
from probe_agent.runtime.identity import Rank
from probe_agent.runtime.job_errors import pass_on_if_the_jobs
from tests.support.processes import run, script


@pytest.fixture
def chosen(tmp_path):
    return settings.resolve({"nfs_path": tmp_path, "ranks": "1"})


def test_the_jobs_own_patch_of_a_scaler_outlasts_ours(monkeypatch):
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(scaler, "step", scaler.step)  # So that it is put back.
    watcher = StepWatcher(lambda _: None, lambda: True, lambda action: action())
    scaler.step = theirs = lambda self, optimizer: None
    watcher.remove()
    assert scaler.step is theirs


def test_a_child_may_call_a_module_that_cannot_be_hashed(chosen):
    @dataclass
    class Scale(torch.nn.Module):
        def __post_init__(self):
            super().__init__()

        def forward(self, x):
            return 2 * x

    child = Child(chosen, launched=False)
    try:
        assert Scale()(3) == 6
    finally:
        child._remove()
    assert gaps.collect_stray(chosen) == [gaps.StrayGap.FAILURE.value]


def test_a_failure_of_ours_is_contained_beside_a_list_that_holds_itself():
    def hook(args):
        raise OSError

    loop = []
    loop.append(loop)
    with pytest.raises(OSError) as caught:
        hook((loop,))
    pass_on_if_the_jobs(caught.value)


@pytest.mark.parametrize("handler", [lambda number, frame: 1 / 0, lambda *args: 1 / 0])
def test_what_a_signal_handler_raises_is_the_jobs(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    with pytest.raises(ZeroDivisionError) as caught:
        signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)
    with pytest.raises(ZeroDivisionError):
        pass_on_if_the_jobs(caught.value)


def test_a_forked_child_does_not_wait_for_a_thread_that_was_joining(chosen):
    task = OnlineTask(chosen, "none", lambda: Rank(0, True), None, None)
    holder = threading.Thread(target=task._joining.acquire)  # Gone, as after a fork.
    holder.start()
    holder.join()
    task.disown()
    assert task._joining.acquire(timeout=1)


def test_an_import_that_is_under_way_skips_no_finder_as_the_agent_starts(tmp_path):
    job = """
        import sys

        class Importing:
            def find_spec(self, name, path=None, target=None):
                if name == "wanted":
                    import torch

        sys.meta_path.insert(len(sys.meta_path) - 1, Importing())
        import wanted
    """
    for name in ("torch.py", "wanted.py"):
        (tmp_path / name).touch()
    environment = {**os.environ, **bootstrap_variables()}
    process = run(sys.executable, script(tmp_path, job), env=environment)
    assert process.returncode == 0, process.stderr
