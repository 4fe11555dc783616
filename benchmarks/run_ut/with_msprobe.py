"""Runs the msprobe release that is on PYTHONPATH, with the CPU standing in for its device.

python -m benchmarks.run_ut.with_msprobe dump DIR MODEL:PRECISION:TASK[:FAULT]...
python -m benchmarks.run_ut.with_msprobe COMMAND FLAG...
"""

import contextlib
import json
import os
import sys
from pathlib import Path

from tests.support import faulty_kernels
from tests.support.msprobe_files import cpu_as_device


def dump(folder, jobs):
    """Each job is a child, since the debugger is a singleton and patches torch for good."""
    from tests.support import models

    # Some releases break transformers' imports, so the models are built first.
    steps = {job: models.trainer(*job.split(":")[:2]) for job in jobs}
    from msprobe.pytorch import PrecisionDebugger

    for job, step in steps.items():
        if child := os.fork():
            os.waitpid(child, 0)
            continue
        _, _, task, *fault = job.split(":")
        path = Path(folder, job.replace(":", "_"))
        path.mkdir(parents=True, exist_ok=True)
        config = {"task": task, "dump_path": str(path), "level": "L1", "risk_level": "ALL"}
        config |= {"rank": [], "step": [], task: {"scope": [], "list": [], "data_mode": ["all"]}}
        (path / "config.json").write_text(json.dumps(config))
        (path / "config.json").chmod(0o640)
        debugger = PrecisionDebugger(config_path=str(path / "config.json"))
        with faulty_kernels.planted(*fault) if fault else contextlib.nullcontext():
            debugger.start()
            step()
            debugger.stop()
        debugger.step()
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    cpu_as_device.allow_old_releases()
    if sys.argv[1] == "dump":
        dump(sys.argv[2], sys.argv[3:])
    else:
        cpu_as_device.main()
