"""How `probe run-ut` grows with a dump's size: python -m benchmarks.run_ut.scale CALLS...

One call in 20 computes, and the others are views, which are only read and counted.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def dump(calls):
    tensor = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [4, 4]}
    tensor |= {"Max": 2.0, "Min": -2.0, "Mean": 0.0, "Norm": 4.0, "requires_grad": False}
    entry = {"input_args": [tensor], "input_kwargs": {}, "output": [tensor]}
    data = {f"Tensor.{'t' if n % 20 else 'clone'}.{n}.forward": entry for n in range(calls)}
    return json.dumps({"task": "statistics", "framework": "pytorch", "data": data})


def main():
    for calls in map(int, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "dump.json").write_text(dump(calls))
            command = ["-m", "probe_server.commands.probe", "run-ut", "-api_info", folder]
            child = subprocess.Popen(
                [sys.executable, *command, "-o", folder], stdout=subprocess.DEVNULL
            )
            usage = os.wait4(child.pid, 0)[2]
            counts = json.loads(Path(folder, "summary.json").read_text())["counts"]
        seconds, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss >> 10
        print(
            f"{calls:,} calls: {seconds:.1f} s, {peak} MiB in the largest process, {counts}",
            flush=True,
        )


if __name__ == "__main__":
    main()
