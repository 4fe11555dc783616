"""How long until the last verdict on every call of one step, with msprobe and with npu-probe.

python -m benchmarks.last_verdict FOLDER [--transports tcp folder] [--pairs N]

FOLDER holds msprobe 8.1.2:
    pip install --target FOLDER 'twisted[tls]==24.11.0' pyopenssl==24.2.1 einops psutil tabulate
    pip install --target FOLDER --no-deps mindstudio-probe==8.1.2 tensorboard absl-py \\
        matplotlib contourpy cycler fonttools kiwisolver pillow pyparsing

The step is the fourth of `benchmarks.online`. Each server has two workers, which are ready before
the job starts, and shares this machine with it. The clock starts with the step. msprobe's stops at
its last write to a CSV, which leaves out its shutdown. Ours stops when the agent has exited with
every call acknowledged, and is the median of steps just before and just after msprobe's.

msprobe's server needs CUDA, so `with_msprobe` has it run on the CPU what it would run on a GPU.
Its TCP is plaintext, which is in its favour. Ours always uses TLS.
"""

import argparse
import csv
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import torch

from benchmarks.last_verdict import with_msprobe
from benchmarks.measuring import cpu_seconds, serving, spread
from benchmarks.online import every_call, make_step
from tests.support.processes import ENVIRONMENT, children, first_on_path, free_port, wait_for

STEP = 3
OURS_ON_EACH_SIDE = 3
LONGEST_SECONDS = 1800


@contextmanager
def started(release, log, *arguments):
    command = [sys.executable, "-u", "-m", with_msprobe.__name__, *map(str, arguments)]
    paths = os.pathsep.join([release, str(Path(__file__).parents[2])])
    environment = ENVIRONMENT | first_on_path(paths) | {"GLOO_SOCKET_IFNAME": "lo"}
    with log.open("w") as file:
        options = {"stdout": file, "stderr": file, "cwd": log.parent, "start_new_session": True}
        process = subprocess.Popen(command, env=environment, **options)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def write_configs(folder, transport):
    where = {"host": "127.0.0.1", "port": free_port(), "tls_path": "", "nfs_path": ""}
    if transport == "folder":
        (shared := folder / "shared").mkdir(0o750)
        where["nfs_path"] = str(shared)
    capture = {"scope": [], "list": [], "data_mode": ["all"], "online_run_ut": True}
    usual = {"dump_path": str(folder / "dump"), "rank": [], "step": [STEP], "level": "L1"}
    for name, task, settings in (
        ("job", "tensor", capture),
        ("server", "run_ut", {"is_online": True, "rank_list": [0]}),
    ):
        path = folder / f"{name}.json"
        path.write_text(json.dumps({**usual, "task": task, task: settings | where}))
        path.chmod(0o640)


def msprobe(release, transport):
    """Return the wait, the CPU seconds of the server and its workers, and the verdicts' counts."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_configs(folder, transport)
        logs = {name: folder / f"{name}.log" for name in ("server", "job")}

        def start(name, *arguments):
            config = folder / f"{name}.json"
            return stack.enter_context(started(release, logs[name], name, config, *arguments))

        def finish(name, process):
            """Return the CPU seconds that it and its children took."""
            before = os.times()
            if process.wait(LONGEST_SECONDS):
                sys.exit(f"msprobe's {name} failed:\n{logs[name].read_text()[-3000:]}")
            return sum(os.times()[2:4]) - sum(before[2:4])

        def is_ready():
            return logs["server"].read_text().count("Start run_ut_process") == with_msprobe.WORKERS

        server = start("server", folder)
        wait_for(lambda: is_ready() or server.poll() is not None)
        if not is_ready():
            sys.exit(f"msprobe's server did not start:\n{logs['server'].read_text()[-3000:]}")
        starting = sum(map(cpu_seconds, [server.pid, *children(server.pid)]))
        finish("job", start("job"))
        spent = finish("server", server) - starting
        began = float(logs["job"].read_text().partition(with_msprobe.STEP_BEGAN)[2].split()[0])
        verdicts = Counter()
        for path in folder.glob("*_result_*_rank0.csv"):
            with path.open(encoding="utf-8-sig", newline="") as file:
                verdicts.update(row[1] for row in list(csv.reader(file))[1:])
        ended = max(path.stat().st_mtime for path in folder.glob("*.csv"))
        return ended - began, spent, dict(verdicts)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=os.path.abspath)
    parser.add_argument("--transports", nargs="*", choices=["tcp", "folder"], default=["tcp"])
    parser.add_argument("--pairs", type=int, default=1)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    step, numbers = make_step(), count()
    with serving("--workers", with_msprobe.WORKERS) as server:
        processes = [server.process.pid, *children(server.process.pid)]

        def ours():
            """Return the wait, the CPU seconds of the server and its workers, and the counts."""
            before = sum(map(cpu_seconds, processes))
            *_, wait, summary = every_call(step, server, f"job{next(numbers)}", [STEP])
            return wait, sum(map(cpu_seconds, processes)) - before, summary["counts"]

        for _ in range(2):
            ours()
        for transport in flags.transports * flags.pairs:
            runs = [ours() for _ in range(OURS_ON_EACH_SIDE)]
            theirs, their_cpu, verdicts = msprobe(flags.folder, transport)
            runs += [ours() for _ in range(OURS_ON_EACH_SIDE)]
            waits, spent, counts = zip(*runs, strict=True)
            print(f"msprobe, by {transport}: {theirs:.1f} s, {verdicts}")
            print(f"  its server's CPU time: {their_cpu:.1f} s")
            print(f"npu-probe, by tls: {spread(waits, ' s')}, {counts[-1]}")
            print(f"  its server's CPU time: {spread(spent, ' s')}")
            print(f"  sooner by {spread([theirs / wait for wait in waits], digits=0)}", flush=True)


if __name__ == "__main__":
    main()
