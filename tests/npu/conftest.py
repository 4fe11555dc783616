import json
import os
import uuid
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.processes import run

ROOT = Path(__file__).parents[2]


class Scene(NamedTuple):
    """What one function of a job returned, and the rows that its calls got."""

    returned: object
    rows: list

    def operators(self, *statuses):
        return {row["Operator"] for row in self.rows if not statuses or row["Status"] in statuses}

    @property
    def not_passed(self):
        failed = (row for row in self.rows if row["Status"] != "pass")
        return [(row["Operator"], row["Status"], row["Message"]) for row in failed]


@pytest.fixture(scope="session")
def with_npu():
    """The environment in which `import torch_npu` gives the simulated device."""
    folders = [ROOT / "tests" / "simulated", ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(map(str, folders))}


@pytest.fixture(scope="session")
def play(shared_server, with_npu):
    """Return a function that runs a job of `jobs/stage.py`, and gives its scenes by name."""

    def start(module):
        name = uuid.uuid4().hex
        arguments = ["-m", module.__name__, shared_server.address, shared_server.tls, name]
        process = run("python", *arguments, env=with_npu)
        assert process.returncode == 0, process.stderr
        assert "checking is off" not in process.stderr, process.stderr
        rows = defaultdict(list)
        for row in shared_server.job(name).details():
            rows[int(row["Step"])].append(row)
        returned = json.loads(process.stdout)
        return {key: Scene(returned[key], rows[step]) for step, key in enumerate(returned)}

    return start
