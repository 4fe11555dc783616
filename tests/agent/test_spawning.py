"""How the agent gets into a process: with a spawned child's `Process`, and after an import."""

import sys
from importlib import import_module

from probe_agent.runtime.after_import import when_imported
from tests.support.processes import run, script


def test_a_child_that_cannot_import_the_agent_still_runs(tmp_path):
    (other := tmp_path / "other").mkdir()
    (other / "probe_agent.py").write_text("")
    job = f"""
        import multiprocessing, sys

        if __name__ == "__main__":
            from probe_agent.cli import autostart

            autostart.fall_back_in_children(["aten.sin"])
            sys.path.insert(0, {str(other)!r})
            multiprocessing.get_context("spawn").Process(target=print, args=["ran"]).start()
        """
    process = run("python", script(tmp_path, job))
    assert process.stdout == "ran\n" and "this process runs unchecked" in process.stderr


def test_each_of_several_actions_follows_the_first_import_only(tmp_path, monkeypatch):
    (tmp_path / "awaited.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    for _ in range(2):
        when_imported("awaited", lambda: seen.append(sys.modules["awaited"].value))
    for _ in range(2):
        assert "exec_module" not in vars(import_module("awaited").__loader__)
        del sys.modules["awaited"]
    assert seen == [1, 1]
