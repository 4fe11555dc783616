"""Both sides on conda-forge's Python, which is built for an old C library and lacks some calls."""

import json
import os
import re
from pathlib import Path

import pytest

from tests.support.processes import run

OLD = os.environ.get("PROBE_TEST_OLD_NPU")
pytestmark = pytest.mark.skipif(not OLD, reason="scripts/setup-old-npu makes its environment")
ROOT = Path(__file__).parents[2]
NAMES = """
import json
modules = "errno fcntl mmap os resource select signal socket sqlite3 ssl stat time".split()
print(json.dumps([f"{name}.{each}" for name in modules for each in dir(__import__(name))]))
"""


def test_the_source_names_nothing_that_it_lacks_but_what_has_a_stand_in():
    usual, condas = (
        set(json.loads(run(python, "-c", NAMES).stdout))
        for python in ("python", Path(OLD, "bin", "python"))
    )
    used = {
        (name, path.name)
        for package in ("probe_agent", "probe_server", "proto")
        for path in (ROOT / package).rglob("*.py")
        for name in re.findall(r"\b\w+\.\w+", path.read_text(encoding="utf-8"))
        if name in usual and name not in condas
    }
    assert used <= {("os.memfd_create", "host.py")}


def test_a_server_and_an_agent_run_there_over_tls(tmp_path):
    checkout = {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "proto")))}
    process = run(Path(OLD, "bin", "probe"), "demo", env=checkout, cwd=tmp_path)
    assert process.returncode == 0 and "found the planted fault" in process.stdout, process.stderr
