"""Real servers and jobs, and readers for what they write."""

import csv
import faulthandler
import json
import os
import re
import socket
import subprocess
import sys
import textwrap
import time
import urllib.request
import uuid
from pathlib import Path

BIN = Path(sys.executable).parent
ENVIRONMENT = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", "OMP_NUM_THREADS": "1"}
ATTACHED = r"probe-agent \[rank \d+\]: attached to .*\n"


def run(program, *arguments, env=(), timeout=300, **options):
    process = subprocess.run(
        [BIN / program, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env={**ENVIRONMENT, **dict(env)},
        **options,
    )
    # Whether the agent shows its progress depends only on how busy the machine is.
    process.stderr = re.sub(
        r"probe-agent \[rank \d+\]: waiting to deliver .*\n", "", process.stderr
    )
    process.attached = re.findall(ATTACHED, process.stderr)
    process.stderr = re.sub(ATTACHED, "", process.stderr)
    return process


def first_on_path(folder):
    paths = [str(folder), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def script(folder, text, name="job.py"):
    path = folder / name
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value


def end_if_stuck():
    """End this rank with its threads' stacks, unless it calls this again within eight minutes."""
    faulthandler.dump_traceback_later(480, exit=True)


def free_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]


def children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def notices(result):
    return [line for line in result.stderr.splitlines() if line.startswith("probe-agent")]


class Results:
    def __init__(self, folder):
        self.folder = folder

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def blamed(self):
        return [f["operator"] for f in self.summary["findings"] if f["status"] == "error"]

    def table(self, name, rank=0):
        (path,) = self.folder.glob(f"{name}_*_rank{rank}.csv")
        with path.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def details(self, rank=0):
        return self.table("accuracy_checking_details", rank)

    def results(self, rank=0):
        return self.table("accuracy_checking_result", rank)

    def steps_of(self, operator):
        return [int(row["Step"]) for row in self.details() if row["Operator"] == operator]


class Server(Results):
    def __init__(self, folder, tls, *flags, port=0, own_flags=False):
        super().__init__(folder)
        self.tls = tls
        self._log = folder.with_suffix(".log")
        usual = [] if own_flags else ["--tls-path", tls, "--host", "127.0.0.1", "--port", port]
        command = [BIN / "probe-server", *usual, "-o", folder, "--workers", 1, *flags]
        self._again = (folder, tls, *flags), {"own_flags": own_flags}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, env=ENVIRONMENT
            )
        wait_for(lambda: "listening on" in self.output or self.process.poll() is not None)
        assert "listening on" in self.output, self.output
        self.address = self.output.partition("listening on ")[2].split()[0]

    @property
    def output(self):
        return self._log.read_text()

    def agent_flags(self):
        return ["--server", self.address, "--tls-path", self.tls]

    def launch(self, *arguments, **options):
        return run("probe-agent", *self.agent_flags(), *arguments, **options)

    def job(self, name):
        """Return the results of a job on a server of many, once it is over."""
        wait_for(lambda: f"Results are in {self.folder / name}\n" in self.output)
        return Results(self.folder / name)

    def check(self, path, *flags, arguments=(), **options):
        """Run a script under the agent. Return the process and its results."""
        name = uuid.uuid4().hex
        command = [sys.executable, path, *arguments]
        process = self.launch("--job-id", name, *flags, "--", *command, **options)
        assert process.returncode == 0, process.stderr
        return process, self.job(name)

    def restarted(self):
        """Return a new server with the same flags, folder and port."""
        arguments, options = self._again
        port = 0 if options["own_flags"] else self.address.rpartition(":")[2]
        return Server(*arguments, port=port, **options)

    def metrics(self):
        address = self.output.partition("metrics on ")[2].split()[0]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{address}/metrics", timeout=60) as page:
            lines = [line.rpartition(" ") for line in page.read().decode().splitlines()]
        return {name: float(value) for name, _, value in lines if not name.startswith("#")}

    def wait(self):
        return self.process.wait(120)

    def kill(self):
        self.process.kill()
        self.process.wait()
