import importlib.util
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.server.mindspore import recorder

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="session")
def in_mindspore():
    """Return a function that runs Python in a process of its own, since the import is slow."""
    if importlib.util.find_spec("mindspore") is None:
        pytest.skip("MindSpore is not installed")

    def run(*words):
        done = subprocess.run(
            [sys.executable, *map(str, words)],
            cwd=ROOT,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    return run


@pytest.fixture(scope="session")
def recording(in_mindspore, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mindspore")
    in_mindspore("-m", recorder.__name__, folder, "float32")
    facts = json.loads((folder / "facts.json").read_text())
    return SimpleNamespace(calls=list(recorder.read(folder)), **facts)
