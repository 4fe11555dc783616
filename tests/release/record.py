"""Stores what the installed npu-probe writes, for later releases to be tested against.

    python -m tests.release.record COMMIT

It writes COMMIT.tar.xz (results, an unfinished job with its spool, and a dump) and COMMIT.txt (the
public interface) beside this file.
"""

import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support.processes import BIN, ENVIRONMENT, Server, run, wait_for

HERE = Path(__file__).parent
FLAGS = ["--coverage", "all", "--job-id", "pinned"]


def finished_job(scratch):
    server = Server(scratch / "results", scratch / "tls", "--rank-list", 0)
    server.launch(*FLAGS, "--", sys.executable, "job.py", cwd=scratch)
    assert server.wait() == 1, server.output


def unfinished_job(scratch):
    """The server is killed in the middle of a step, and the rest of the job goes to a spool."""
    server = Server(scratch / "unfinished", scratch / "tls", "--rank-list", 0)
    command = [BIN / "probe-agent", *server.agent_flags(), *FLAGS, "--spool", "spool", "--"]
    command += [sys.executable, "job.py", "wait"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=scratch, env=ENVIRONMENT) as job:
        wait_for(lambda: list(server.folder.glob("*details*")))
        wait_for(lambda: 1 in server.steps_of("aten.mean.default"))
        server.kill()
        job.communicate(b"\n")


def dump(scratch):
    config = {"task": "tensor", "level": "mix", "dump_path": "dump", "step": [1]}
    (scratch / "config.json").write_text(json.dumps(config))
    run("probe-agent", "--config", "config.json", "--", sys.executable, "job.py", cwd=scratch)
    for path in scratch.glob("dump/*/*/*.json"):
        text = path.read_text().replace(sys.prefix, "/venv").replace(str(scratch), "/job")
        path.write_text(text)


def main(release):
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        shutil.copy(HERE / "job.py", scratch)
        run("probe", "certs", scratch / "tls")
        for write in (finished_job, unfinished_job, dump):
            write(scratch)
        with tarfile.open(HERE / f"{release}.tar.xz", "w:xz") as archive:
            for name in ("results", "unfinished", "spool", "dump"):
                archive.add(scratch / name, name)
    (HERE / f"{release}.txt").write_text(run("python", HERE / "interface.py").stdout)


if __name__ == "__main__":
    main(sys.argv[1])
