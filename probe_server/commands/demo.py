"""`probe demo`: the whole online check on this machine, through the real commands."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from probe_proto.command_line import Exit
from probe_proto.errors import UsageError
from probe_server.commands import certs
from probe_server.commands.preflight import SERVER, require, writable_folder

PLANTED = "aten.gelu_backward.default"
_SERVER_SECONDS = 60
_ALONE = {"RANK": "0", "WORLD_SIZE": "1"}  # Whatever job the shell belongs to.


def run(name: str) -> Exit:
    require(*SERVER)
    output = writable_folder(name, "-o").absolute()
    with tempfile.TemporaryDirectory(prefix="probe-demo-") as scratch:
        _announce("Making certificates, and starting probe-server.")
        certs.write(Path(scratch))
        _check_training(scratch, output)
    findings = json.loads((output / "summary.json").read_text(encoding="utf-8"))["findings"]
    blamed = {finding["operator"]: finding for finding in findings if finding["status"] == "error"}
    if PLANTED not in blamed:
        raise UsageError(f"the planted fault was not found; please report this, with {output}")
    if script := blamed[PLANTED]["reproducer"]:  # A full disk leaves none.
        _reproduce(output / script)
    _announce(f"The check found the planted fault: {PLANTED}.\nOpen {output / 'report.html'}")
    return Exit.NO_FAULT


def _reproduce(script: Path) -> None:
    shutil.copyfile(Path(__file__).with_name("demo_fault.py"), script.with_name("prepare.py"))
    _announce(f"Running the finding's reproducer: python {shlex.quote(str(script))}")
    if subprocess.run([sys.executable, script]).returncode != Exit.FAULT:
        raise UsageError(f"the reproducer missed the fault; please report this, with {script}")


def _check_training(tls: str, output: Path) -> None:
    def command(module: str, *arguments: str) -> list[str]:
        return [sys.executable, "-m", module, *arguments]

    serve = command(f"{__package__}.serve", "--tls-path", tls, "-o", str(output))
    serve += ["--host", "127.0.0.1", "--port", "0", "--rank-list", "0", "--workers", "1"]
    # Its own progress display would run into the job's output.
    with subprocess.Popen(
        serve, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=tls
    ) as server:
        try:
            address = _await_address(server)
            _announce(
                f"Training a small model under probe-agent. The demo has planted a fault in "
                f"{PLANTED}:\nit ignores `approximate`, and always uses the tanh form."
            )
            agent = command("probe_agent.cli.launcher", "--server", address, "--tls-path", tls)
            job = [*agent, "--job-id", "demo", "--coverage", "all"]
            job += ["--", *command(f"{__package__}.demo_job")]
            if subprocess.run(job, cwd=tls, env={**os.environ, **_ALONE}).returncode:
                raise UsageError("the demo's training job failed; see the error above")
            _announce("The loss fell, and nothing looked wrong. This is what the server says.")
            print(server.communicate(timeout=_SERVER_SECONDS)[0], end="")
        except subprocess.TimeoutExpired:
            raise UsageError("the server never heard from the job; see the message above") from None
        finally:
            server.kill()


def _await_address(server: "subprocess.Popen[str]") -> str:
    for line in server.stdout or ():
        print(line, end="", flush=True)
        if line.startswith("listening on "):
            return line.split()[-1]
    raise UsageError("the server did not start; see the error above")


def _announce(text: str) -> None:
    print(f"\n== {text}", flush=True)
