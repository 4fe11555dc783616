import json

import pytest
import torch

from probe_agent.pytorch import PrecisionDebugger
from probe_agent.runtime.lifecycle import Lifecycle


class Dumps:
    """Makes the debugger from a config.json, and reads what it wrote."""

    def __init__(self, folder):
        self.config, self.path = folder / "config.json", folder / "dump"

    def configure(self, task="statistics", section=None, **top):
        values = {"task": task, "dump_path": str(self.path), task: section or {}, **top}
        self.config.write_text(json.dumps(values), encoding="utf-8-sig")
        return self.config

    def debugger(self, *arguments, **top):
        return PrecisionDebugger(self.configure(*arguments, **top))

    def run(self, function, *arguments, model=None, **top):
        """Dump one step, and return its entries."""
        debugger = self.debugger(*arguments, **top)
        debugger.start(model)
        function()
        debugger.stop()
        self.close()
        return self.read()["data"] if self.folder().exists() else {}

    def close(self):
        if Lifecycle.current is not None:
            Lifecycle.current.close()
        PrecisionDebugger._instance = None

    def folder(self, step=0, rank=0):
        return self.path / f"step{step}" / f"rank{rank}"

    def read(self, name="dump", **where):
        return json.loads((self.folder(**where) / f"{name}.json").read_text())

    def tensor(self, element):
        path = self.folder() / "dump_tensor_data" / element["data_name"]
        return torch.load(path, weights_only=True)


@pytest.fixture
def dumps(tmp_path):
    torch.manual_seed(0)
    made = Dumps(tmp_path)
    yield made
    made.close()
