import json
import uuid
from collections import defaultdict
from typing import NamedTuple

import pytest

from tests.support.processes import Results, run


class Scene(NamedTuple):
    """What one function of a job returned, and the rows that its calls got."""

    returned: object
    rows: list
    results: Results  # The whole job's.

    def operators(self, *statuses):
        return {row["Operator"] for row in self.rows if not statuses or row["Status"] in statuses}

    @property
    def not_passed(self):
        failed = (row for row in self.rows if row["Status"] != "pass")
        return [(row["Operator"], row["Status"], row["Message"]) for row in failed]


@pytest.fixture(scope="session")
def play(shared_server, npu_environment):
    """Return a function that runs a job of `jobs/stage.py`, and gives its scenes by name."""

    def start(module, chip="910B", **variables):
        name = uuid.uuid4().hex
        arguments = ["-m", module.__name__, shared_server.address, shared_server.tls, name]
        process = run("python", *arguments, env={**npu_environment(chip), **variables}, timeout=600)
        assert process.returncode == 0, process.stderr
        assert "checking is off" not in process.stderr, process.stderr
        rows, results = defaultdict(list), shared_server.job(name)
        for row in results.details():
            rows[int(row["Step"])].append(row)
        returned = json.loads(process.stdout)
        return {key: Scene(returned[key], rows[step], results) for step, key in enumerate(returned)}

    return start
