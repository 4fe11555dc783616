"""`probe-agent`: runs a command with the agent inside each of its training processes.

The launcher replaces itself by the command, so signals, the terminal and the exit status are the
job's own. The agent gets in through a `sitecustomize` module on PYTHONPATH.
"""

import argparse
import contextlib
import os
import select
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from probe_agent import settings
from probe_agent.cli import autostart, operator_names
from probe_agent.runtime import detached, log
from probe_agent.sidecar import adjust
from probe_proto import command_line, host
from probe_proto.errors import CertificateError, UsageError
from probe_proto.indices import Indices
from probe_proto.messages import DEFAULT_PORT

_WATCH_SECONDS = 0.1


def main() -> int:
    return command_line.run("probe-agent", lambda: _launch(sys.argv[1:]))


def _parser() -> argparse.ArgumentParser:
    parser = command_line.Parser(
        "probe-agent",
        "Run COMMAND, and have probe-server check the kernels that it runs. `probe-agent doctor` "
        "tries the installation, the way to the server and this machine's device first. "
        "`probe-agent adjust` changes the coverage of a running job.",
        usage="%(prog)s --server HOST[:PORT] --tls-path DIR [options] -- COMMAND...\n"
        "       %(prog)s --config DUMP_CONFIG [--ranks ...] [--steps ...] -- COMMAND...\n"
        "       %(prog)s doctor [--server HOST[:PORT] --tls-path DIR] [--report FILE]\n"
        "       %(prog)s adjust [--coverage sample|all|off] [--budget PERCENT]",
    )
    add = parser.add_argument
    add("--server", metavar="HOST[:PORT]", help=f"where probe-server listens (port {DEFAULT_PORT})")
    add("--tls-path", metavar="DIR", help="folder with ca.crt, client.crt and client.key")
    add("--ranks", metavar="0,2-3", help="the ranks to check (default: all)")
    add("--steps", metavar="1-2", help="the steps to check, counted from 0 (default: all)")
    add(
        "--coverage",
        metavar="sample|all|off",
        help="sample (the default) checks new kinds of call first, and then the longest unchecked, "
        "within the budget; all checks every call, at any cost; off waits for `probe-agent adjust`",
    )
    add("--budget", metavar="PERCENT", help="what sample may add to the job's time (default: 1)")
    add(
        "--unit",
        metavar="kernel|api",
        help="kernel (the default) checks each kernel; api checks each call of a PyTorch function "
        "as a whole, forward and backward, which also finds faults in wrappers and derivatives",
    )
    add("--job-id", metavar="ID", help="names the job to the server (default: the scheduler's id)")
    add("--spool", metavar="DIR", help="where calls wait for a slow server (default: in TMPDIR)")
    add("--spool-mib", metavar="N", help="the most that a rank puts on a disk (default: 32768)")
    add("--memory-mib", metavar="N", help="the most that a rank keeps in memory (default: 256)")
    add("--nfs-path", metavar="DIR", help="deliver through this shared folder, not the network")
    add(
        "--fallback",
        metavar="OPERATOR",
        action="append",
        help="run this kernel, such as aten.addcdiv_, on the CPU or at higher precision, which "
        "changes the job's results; may be repeated, and needs no server",
    )
    add("--config", metavar="FILE", help="msprobe's config.json; flags override it")
    add("--insecure", action="store_true", help="send the job's tensors in plaintext")
    add("command", nargs=argparse.REMAINDER, help="the job, such as: python train.py")
    return parser


def _launch(arguments: Sequence[str]) -> int:
    if arguments and arguments[0] == "doctor":
        from probe_agent.cli.doctor import command as doctor

        return doctor.main(arguments[1:])
    if arguments and arguments[0] == "adjust":
        return _adjust(arguments[1:])
    options = vars(_parser().parse_args(arguments))
    command = options.pop("command")
    if command[:1] == ["--"]:
        del command[0]
    if not command:
        raise UsageError("there is no command to run; put it last, like: -- python train.py")
    fallback = operator_names.parse(options.pop("fallback") or (), "--fallback")
    handed, tls_path = autostart.offline_settings(options), ""
    if handed is None and (any(options.values()) or not fallback):
        chosen = settings.resolve(options, as_flags=True)
        handed, tls_path = chosen.to_json(), chosen.tls_path
    if not shutil.which(command[0]):
        raise UsageError(f"{command[0]!r} is not a program that can be run; check its name")
    environment = dict(os.environ)
    if fallback:
        operator_names.require_known_elsewhere(fallback, "--fallback")
        environment.update(autostart.bootstrap_variables())
        environment[operator_names.FALLBACK_VARIABLE] = " ".join(fallback)
    try:
        if tls_path:
            from probe_proto import tls  # Here, where a failure to load it gives status 2.

            tls.load(Path(tls_path), "client")
    except CertificateError as error:
        log.say(f"the job runs unchecked: {error}")
    else:
        environment.update(_injection(handed) if handed else {})

    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        if folder := environment.get(log.LAUNCH_FOLDER):
            Path(folder, log.JOINED).touch()  # The refusal says enough.
        raise UsageError(
            f"cannot run {command[0]!r}: {error.strerror}; check its first line (#!...)"
        ) from None


def _adjust(arguments: Sequence[str]) -> int:
    parser = command_line.Parser(
        "probe-agent adjust",
        "Change what the agent checks in your jobs that are running on this machine, from their "
        "next step on. With neither --coverage nor --budget, only list them.",
    )
    parser.add_argument("--coverage", metavar="sample|all|off")
    parser.add_argument("--budget", metavar="PERCENT", help="of the job's time, for sample")
    parser.add_argument("--job-id", metavar="ID", help="only this job")
    parser.add_argument("--ranks", metavar="0,2-3", help="only these ranks")
    flags = vars(parser.parse_args(arguments))
    changes = {key: flags[key] for key in ("coverage", "budget") if flags[key] is not None}
    settings.coverage_changes(changes, lambda key: f"--{key}")
    Indices.parse(flags["ranks"], "--ranks")
    request = {"job": flags["job_id"], "ranks": flags["ranks"], "changes": changes}
    answers = sorted(adjust.ask(request), key=lambda answer: (answer["job"], answer["rank"]))
    if not any(answer["meant"] for answer in answers):
        others = ", ".join(f"rank {a['rank']} of job {a['job']}" for a in answers[:10])
        raise UsageError(
            f"no such rank is running here, but there is {others}; give one of those"
            if others
            else "no job of yours is running under the agent here; run this on the job's machine, "
            "in its container, as its user, and once it has begun to compute"
        )
    for answer in answers:
        if answer["meant"]:
            budget = f", budget {answer['budget']:g}%" if answer["calls"] == "sample" else ""
            print(f"job {answer['job']}, rank {answer['rank']}: coverage {answer['calls']}{budget}")
    return 0


def _injection(handed: str) -> dict[str, str]:
    """Return the variables that put the agent into the job."""
    variables = {**autostart.bootstrap_variables(), settings.SETTINGS_VARIABLE: handed}
    try:
        folder = tempfile.mkdtemp(prefix="probe-agent-")
        if os.getpid() != 1:  # A watcher would be this job's child, and be killed when it ends.
            _leave_watcher(folder)
    except OSError:  # Then each rank speaks for itself.
        return variables
    return {**variables, log.LAUNCH_FOLDER: folder, log.COMMAND: str(os.getpid())}


def _leave_watcher(folder: str) -> None:
    """Leave a process that tidies up after the job, and speaks up if nothing in it was a rank."""
    job = detached.JobProcess.describe()
    all_ended, any_runs = os.pipe()
    with detached.adopting_no_orphans():
        if child := os.fork():
            with contextlib.suppress(ChildProcessError):  # If SIGCHLD is ignored.
                os.waitpid(child, 0)
            os.set_inheritable(any_runs, True)
            return
        try:
            os.setsid()
            if os.fork() == 0:  # A grandchild, so the job finds no child that it did not start.
                detached.settle(keep=(job, all_ended))
                _watch(folder, detached.JobProcess(job), all_ended)
        except Exception as error:
            if not (remedy := host.limit_behind(error)):
                log.write_traceback(error)
            log.say(
                "the job goes on, but there will be no warning if nothing in it is checked: "
                + (remedy or "the launcher failed with the error above; please report this")
            )
        finally:
            os._exit(0)


def _watch(folder: str, job: detached.JobProcess, all_ended: int) -> None:
    """Warn if nothing was checked. `all_ended` closes once all of the job's processes end."""
    ending, alone = select.poll(), False
    ending.register(all_ended, select.POLLIN)
    while not job.has_ended():
        job.follow_stderr()
        if alone:  # The job has closed the pipe itself.
            time.sleep(_WATCH_SECONDS)
        alone = bool(ending.poll(_WATCH_SECONDS * 1000))
    joined = Path(folder, log.JOINED)
    if job.shares_stream and not ending.poll(_WATCH_SECONDS * 1000):
        if not joined.exists():
            log.say("nothing is checked so far, but the command has left a process running")
        job.release_stderr()
    ending.poll()
    if not joined.exists():
        log.say(
            "nothing was checked: no process of this command computed with PyTorch or "
            "MindSpore under the agent. If one should have, see that it keeps PYTHONPATH "
            "(no `python -I`, `-E` or `export PYTHONPATH=` that drops the old value)"
        )
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(main())
