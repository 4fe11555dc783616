"""MindSpore runs in processes of its own, which have no torch. One of them serves most tests."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy
import pytest

from tests.support.processes import ENVIRONMENT

JOBS = Path(__file__).with_name("jobs")


class Worker:
    def __init__(self, python, log):
        self._log, self._read = log, 0
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [python, JOBS / "worker.py"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                text=True,
                env=ENVIRONMENT,
            )

    def __call__(self, name, *arguments):
        """Run a function of `jobs`, such as `dumping.jitted`, and keep what the agent `said`."""
        print(json.dumps([name, arguments], default=str), file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        log = self._log.read_text()
        new, self._read = log[self._read :], len(log)
        self.said = "".join(line for line in new.splitlines(True) if line.startswith("probe-agent"))
        assert answer, new
        result, failure = json.loads(answer)
        if failure:
            pytest.fail(failure, pytrace=False)
        assert "please report" not in self.said
        return result


@pytest.fixture(scope="session")
def python():
    if not (other := os.environ.get("PROBE_TEST_OLD_MINDSPORE")) and not find_spec("mindspore"):
        pytest.skip("MindSpore is not installed; it is in the extra `mindspore`")
    return f"{other}/bin/python" if other else sys.executable


@pytest.fixture(scope="session")
def worker(python, tmp_path_factory):
    made = Worker(python, tmp_path_factory.mktemp("worker") / "log")
    yield made
    made.process.kill()
    made.process.wait()


@pytest.fixture(scope="session")
def plain(worker):
    """What each model's training gives without the agent."""
    return {kind: worker("dumping.trained", None, kind) for kind in ("Language", "Vision")}


class Dump:
    def __init__(self, folder):
        self.file, self.path = folder / "config.json", folder / "dump"

    def config(self, task="statistics", section=None, **top):
        values = {"task": task, "dump_path": str(self.path), task: section or {}, **top}
        self.file.write_text(json.dumps(values))
        return self.file

    def read(self, name="dump", step=0, rank=0):
        return json.loads((self.path / f"step{step}/rank{rank}/{name}.json").read_text())

    def entries(self, step=0):
        return self.read(step=step)["data"]

    def array(self, element):
        return numpy.load(self.path / "step0/rank0/dump_tensor_data" / element["data_name"])

    def steps(self):
        return sorted(int(folder.name[4:]) for folder in self.path.glob("step*"))


@pytest.fixture
def dump(tmp_path):
    return Dump(tmp_path)
