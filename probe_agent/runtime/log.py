"""The agent's lines in the job's log. They go to stderr, and never raise."""

import contextlib
import os
import traceback

from probe_proto.errors import UsageError

# A folder that the launcher shares among the processes of its job.
LAUNCH_FOLDER = "PROBE_AGENT_FOLDER"
JOINED = "joined"
HEARTBEAT = "heartbeat"  # A rank has finished while the command went on.
# The id of the launcher's process, which has become the job's command.
COMMAND = "PROBE_AGENT_COMMAND"


def say(text: str, rank: int | None = None) -> None:
    who = "probe-agent" if rank is None else f"probe-agent [rank {rank}]"
    write(f"{who}: {text}\n")


def write(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, text.encode(errors="backslashreplace"))


def write_traceback(error: BaseException) -> None:
    write("".join(traceback.format_exception(error, limit=-20))[-10_000:])


def say_failure(effect: str, error: BaseException, rank: int | None = None) -> None:
    """Tell of an error in the agent. Under a launcher, each kind's traceback is logged once."""
    if isinstance(error, UsageError):
        say(f"{effect}: {error}", rank)
        return
    lines = [line for _, line in traceback.walk_tb(error.__traceback__)]
    if mark(f"failure-{type(error).__name__}-{lines[-1] if lines else 0}"):
        write_traceback(error)
    say(f"{effect}: the agent failed with {error!r}; please report this to npu-probe", rank)


def say_once(topic: str, text: str, rank: int | None = None) -> None:
    """Say `text`, unless another process under the same launcher has spoken on `topic`."""
    if mark(topic):
        say(text, rank)


def is_marked(topic: str) -> bool:
    folder = os.environ.get(LAUNCH_FOLDER)
    return folder is not None and os.path.exists(os.path.join(folder, topic))


def mark(topic: str) -> bool:
    """Leave a mark in the launcher's folder. Return False if it was there already."""
    if folder := os.environ.get(LAUNCH_FOLDER):
        try:
            os.close(os.open(os.path.join(folder, topic), os.O_CREAT | os.O_EXCL, 0o600))
        except FileExistsError:
            return False
        except OSError:
            pass
    return True
