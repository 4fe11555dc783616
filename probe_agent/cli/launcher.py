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
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from probe_agent import settings
from probe_agent.cli import as_msprobe, autostart, invocation, operator_names
from probe_agent.runtime import detached, identity, log
from probe_agent.sidecar import adjust
from probe_proto import command_line, host
from probe_proto.errors import CertificateError, UsageError
from probe_proto.indices import Indices
from probe_proto.messages import DEFAULT_PORT

_WATCH_SECONDS = 0.1
_KEEP_THE_PATH = (
    "see that it keeps PYTHONPATH (no `python -I`, `-E` or `export PYTHONPATH=` that drops the "
    "old value)"
)


def main() -> int:
    return command_line.run("probe-agent", lambda: _launch(sys.argv[1:]))


def _parser() -> argparse.ArgumentParser:
    parser = command_line.Parser(
        "probe-agent",
        "Run COMMAND, and have probe-server check the kernels that it runs. `probe-agent doctor` "
        "tries the installation, the way to the server and this machine's device first. "
        "`probe-agent adjust` changes the coverage of a running job. `probe-agent build` compiles "
        "the hooks' native part in advance.",
        usage="%(prog)s --server HOST[:PORT] --tls-path DIR [options] -- COMMAND...\n"
        "       %(prog)s --config DUMP_CONFIG [--ranks ...] [--steps ...] -- COMMAND...\n"
        "       %(prog)s --as-msprobe [options] -- COMMAND...\n"
        "       %(prog)s doctor [--server HOST[:PORT] --tls-path DIR] [--report FILE]\n"
        "       %(prog)s doctor --seconds N   (or under torchrun, to compare devices)\n"
        "       %(prog)s adjust [--coverage sample|all|off] [--budget PERCENT]\n"
        "       %(prog)s build",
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
    add(
        "--kernel",
        metavar="MODULE.NAME[:WRITTEN,...]",
        action="append",
        help="check this Triton kernel, extension's function or Python function, which bypasses "
        "the dispatcher, against a server plugin's reference for custom.NAME; it may write any of "
        "its tensors, or only those listed after the colon; may be repeated",
    )
    add(
        "--no-watch",
        action="store_true",
        help="do not read each step's loss and gradients, so that no NaN or spike is reported",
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
    add(
        "--as-msprobe",
        action="store_true",
        help="make `import msprobe` give npu-probe's PrecisionDebugger and the like, for "
        "frameworks such as vllm-ascend, verl and SGLang; it needs no server, and the other flags "
        "override the config.json that the framework is given",
    )
    add("--insecure", action="store_true", help="send the job's tensors in plaintext")
    add("command", nargs=argparse.REMAINDER, help="the job, such as: python train.py")
    return parser


def _launch(arguments: Sequence[str]) -> int:
    if arguments and arguments[0] == "doctor":
        from probe_agent.cli.doctor import command as doctor

        return doctor.main(arguments[1:])
    if arguments and arguments[0] == "build":
        return _build(arguments[1:])
    if arguments and arguments[0] == "adjust":
        return _adjust(arguments[1:])
    options = vars(_parser().parse_args(arguments))
    command = options.pop("command")
    if command[:1] == ["--"]:
        del command[0]
    if not command:
        raise UsageError("there is no command to run; put it last, like: -- python train.py")
    fallback = operator_names.parse(options.pop("fallback") or (), "--fallback")
    stands_in, launch_id = options.pop("as_msprobe"), identity.new_id()
    handed, tls_path = autostart.offline_settings(options), ""
    if stands_in:  # Without one of these, the flags are only for the job's debugger.
        checks = any(options[key] is not None for key in ("server", "nfs_path", "config"))
    else:
        checks = any(options.values()) or not fallback
    options["launch_id"] = launch_id
    if handed is None and checks:
        chosen = settings.resolve(options, as_flags=True)
        chosen = replace(chosen, invocation=invocation.shown(arguments, command))
        handed, tls_path = chosen.to_json(), chosen.tls_path
    if not shutil.which(command[0]):
        raise UsageError(f"{command[0]!r} is not a program that can be run; check its name")
    variables = {}
    if stands_in:
        variables[settings.AS_MSPROBE_VARIABLE] = settings.for_debuggers(options)
    if fallback:
        operator_names.require_known_elsewhere(fallback, "--fallback")
        variables[operator_names.FALLBACK_VARIABLE] = " ".join(fallback)
    try:
        if tls_path:
            from probe_proto import tls  # Here, where a failure to load it gives status 2.

            tls.load(Path(tls_path), "client")
    except CertificateError as error:
        log.say(f"the job runs unchecked: {error}")
        handed = None
    if handed:
        variables[settings.SETTINGS_VARIABLE] = handed
    if variables:
        variables.update(autostart.bootstrap_variables())
    if handed or stands_in:
        variables.update(_watching(partial(_closing_remark, bool(handed), stands_in)))
    environment = {**os.environ, **variables}

    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        if folder := variables.get(log.LAUNCH_FOLDER):
            for mark in (log.JOINED, as_msprobe.IMPORTED):  # The refusal says enough.
                Path(folder, mark).touch()
        raise UsageError(
            f"cannot run {command[0]!r}: {error.strerror}; check its first line (#!...)"
        ) from None


def _build(arguments: Sequence[str]) -> int:
    command_line.Parser(
        "probe-agent build",
        "Compile the hooks' native part for this environment's torch, into ~/.cache/npu-probe. "
        "Otherwise the first long job does so in the background.",
    ).parse_args(arguments)
    if not find_spec("torch"):
        raise UsageError("torch is not installed here; run this in the job's own environment")
    from probe_agent.pytorch.online import gate_build

    print(f"Built {gate_build.build()}")
    return command_line.Exit.NO_FAULT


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


def _closing_remark(has_task: bool, stands_in: bool, folder: str) -> str:
    """Return what to say if the marks in `folder` show that the launcher had no effect."""
    joined = Path(folder, log.JOINED).exists()
    if has_task and not joined:
        return (
            "nothing was checked: no process of this command computed with PyTorch or "
            f"MindSpore under the agent. If one should have, {_KEEP_THE_PATH}"
        )
    if stands_in and not Path(folder, as_msprobe.IMPORTED).exists():
        return (
            "--as-msprobe had no effect: no process of this command imported msprobe. Turn it on "
            f"in the framework's settings, and {_KEEP_THE_PATH}. A Ray cluster that is already "
            "running needs its `ray start` under probe-agent --as-msprobe"
        )
    if not joined:
        return (
            "nothing was dumped or checked: this command imported msprobe, but started no "
            "PrecisionDebugger. If it should have, see to the framework's settings for it"
        )
    return ""


def _watching(remark: Callable[[str], str]) -> dict[str, str]:
    """Begin to watch the job, and return the variables by which its processes leave marks."""
    try:
        folder = tempfile.mkdtemp(prefix="probe-agent-")
        if os.getpid() != 1:  # A watcher would be this job's child, and be killed when it ends.
            _leave_watcher(folder, remark)
    except OSError:  # Then each rank speaks for itself.
        return {}
    return {log.LAUNCH_FOLDER: folder, log.COMMAND: str(os.getpid())}


def _leave_watcher(folder: str, remark: Callable[[str], str]) -> None:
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
                _watch(folder, detached.JobProcess(job), all_ended, remark)
        except Exception as error:
            if not (remedy := host.limit_behind(error)):
                log.write_traceback(error)
            log.say(
                "the job goes on, but there will be no warning if nothing in it is checked: "
                + (remedy or "the launcher failed with the error above; please report this")
            )
        finally:
            os._exit(0)


def _watch(
    folder: str, job: detached.JobProcess, all_ended: int, remark: Callable[[str], str]
) -> None:
    """Warn if nothing was checked. `all_ended` closes once all of the job's processes end."""
    ending, alone = select.poll(), False
    ending.register(all_ended, select.POLLIN)
    while not job.has_ended():
        job.follow_stderr()
        if alone:  # The job has closed the pipe itself.
            time.sleep(_WATCH_SECONDS)
        alone = bool(ending.poll(_WATCH_SECONDS * 1000))
    if job.shares_stream and not ending.poll(_WATCH_SECONDS * 1000):
        if not Path(folder, log.JOINED).exists():
            log.say("nothing is checked so far, but the command has left a process running")
        job.release_stderr()
    ending.poll()
    if text := remark(folder):
        log.say(text)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(main())
