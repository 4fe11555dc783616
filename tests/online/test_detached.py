"""Our processes are neither the job's children, nor keep its output open."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from probe_agent.runtime import detached
from tests.support.processes import (
    BIN,
    ENVIRONMENT,
    free_port,
    is_running,
    notices,
    script,
    wait_for,
)
from tests.support.sidecars import sidecars

# A rank without a framework, which starts quickly.
RANK = """
import ctypes, os, signal, sys, time
from probe_agent import settings
from probe_agent.online.sidecar_client import SidecarClient
from probe_proto.call import Call

def begin():
    chosen = settings.Settings.from_json(os.environ[settings.SETTINGS_VARIABLE])
    client = SidecarClient(chosen, 0, "none")
    client.send(Call("none.first"))
    return client
"""
REAPER = """
heard = []
signal.signal(signal.SIGCHLD, lambda *_: heard.append("SIGCHLD"))
{}
reader, writer = os.pipe()
os.set_inheritable(writer, True)
client = begin()
os.close(writer)
assert os.read(reader, 1) == b""
try:
    heard.append(os.wait())
except ChildProcessError:
    pass
client.finish()
client.drain()
time.sleep(0.1)
adopts = ctypes.c_int()
ctypes.CDLL(None).prctl(37, ctypes.byref(adopts), 0, 0, 0)
children = open("/proc/thread-self/children").read()
print(heard, repr(children), adopts.value, signal.pthread_sigmask(signal.SIG_BLOCK, ()))
"""
AS_PID_1 = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]


def launch(flags, *command, before=(), **options):
    return subprocess.Popen(
        list(map(str, [*before, BIN / "probe-agent", *flags, "--", *command])),
        **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE),
        **{"env": ENVIRONMENT, "text": True, **options},
    )


@pytest.mark.parametrize(
    ("setting", "before"),
    [
        ("", ()),
        ("signal.signal(signal.SIGCHLD, signal.SIG_IGN)", ()),
        ("ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)", ()),
        ("assert os.getpid() == 1", AS_PID_1),
    ],
    ids=["handler", "ignored", "subreaper", "pid-1"],
)
def test_the_job_has_no_child_of_ours(shared_server, tmp_path, setting, before):
    if before and (not shutil.which("unshare") or subprocess.run([*before, "true"]).returncode):
        pytest.skip("no process namespace can be made here")
    flags = [*shared_server.agent_flags(), "--job-id", tmp_path.name]
    path = script(tmp_path, RANK + REAPER.format(setting))
    environment = {**ENVIRONMENT, "TMPDIR": str(tmp_path)}
    process = launch(flags, sys.executable, path, before=before, env=environment)
    output, errors = process.communicate(timeout=120)
    assert output == f"[] '' {int('prctl' in setting)} set()\n", errors
    assert [row["Operator"] for row in shared_server.job(tmp_path.name).details()] == ["none.first"]


def test_a_torch_job_that_waits_for_all_its_children_ends(shared_server, tmp_path):
    text = """
        import os, torch
        x = torch.ones(3) * 2
        if not (child := os.fork()):
            os._exit(0)
        try:
            while True:
                print(os.wait()[0] == child)
        except ChildProcessError:
            print("all done")
        """
    process, results = shared_server.check(script(tmp_path, text))
    assert process.stdout == "True\nall done\n" and results.summary["answer"]["status"] == 0


def test_a_subreaper_above_the_rank_can_wait_for_all_its_children(shared_server, tmp_path):
    ending = """
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
if not os.fork():
    client = begin()
    client.finish(command=os.getppid())
    client.drain()
    os._exit(0)
try:
    while True:
        os.wait()
except ChildProcessError:
    print("all done")
"""
    process = shared_server.launch("--", sys.executable, script(tmp_path, RANK + ending))
    assert process.stdout == "all done\n", process.stderr


@pytest.mark.parametrize("shell", [True, False])
def test_an_id_is_not_signalled_once_its_process_has_ended(monkeypatch, shell):
    if not shell:
        monkeypatch.setattr(os, "access", lambda *_: False)
    process = detached.Detached([sys.executable, "-c", "import time; time.sleep(99)"], ())
    assert not process.wait(0) and is_running(process.pid)
    process.kill()
    assert process.wait(60)
    monkeypatch.setattr(os, "kill", lambda *_: pytest.fail("it may be another's by now"))
    process.kill()


def test_a_detached_helper_does_not_keep_the_output_open(shared_server, tmp_path):
    reader, writer = os.pipe()  # As under `3>&1`.
    shell = f"nohup sleep 600 >/dev/null 2>&1 {writer}>&- & echo $!"
    options = {"env": {**ENVIRONMENT, "TMPDIR": str(tmp_path)}, "pass_fds": [writer]}
    process = launch(shared_server.agent_flags(), "bash", "-c", shell, **options)
    os.close(writer)
    helper = int(process.stdout.readline())
    try:
        _, process.stderr = process.communicate(timeout=60)
        assert os.read(reader, 1) == b"" and is_running(helper)
        (notice,) = notices(process)
        assert "nothing is checked so far" in notice and list(tmp_path.iterdir())
    finally:
        os.kill(helper, signal.SIGKILL)
        os.close(reader)
    wait_for(lambda: not list(tmp_path.iterdir()))


def test_a_job_that_becomes_a_daemon_closes_its_output(shared_server, tmp_path):
    ending = """
client = begin()
kept, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
os.dup2(null, 1), os.dup2(null, 2), os.close(kept)
sys.stdin.read()
client.finish()
client.drain()
"""
    path = script(tmp_path, RANK + ending)
    with launch(shared_server.agent_flags(), sys.executable, path) as process:
        assert (process.stdout.read(), process.stderr.read(), process.poll()) == ("", "", None)
        assert len(sidecars(process.pid)) == 1
    assert process.returncode == 0


def test_a_killed_jobs_output_ends_before_its_sidecar_does(tls, tmp_path):
    flags = ["--server", f"127.0.0.1:{free_port()}", "--tls-path", tls, "--spool", tmp_path / "s"]
    path = script(tmp_path, RANK + "begin(), print(flush=True), time.sleep(600)")
    process = launch(flags, sys.executable, path)
    process.stdout.readline()
    (sidecar,) = wait_for(lambda: sidecars(process.pid))
    process.kill()
    errors = process.communicate(timeout=120)[1]
    time.sleep(0.2)
    assert is_running(sidecar) and str(tmp_path / "s") in errors
    wait_for(lambda: not is_running(sidecar))
