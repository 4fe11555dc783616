"""The agent's lines in the job's log. They go to stderr, and never raise."""

import contextlib
import os

# A folder that the launcher shares among the processes of its job.
LAUNCH_FOLDER = "PROBE_AGENT_FOLDER"
JOINED = "joined"


def say(text: str, rank: int | None = None) -> None:
    who = "probe-agent" if rank is None else f"probe-agent [rank {rank}]"
    write(f"{who}: {text}\n")


def write(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, text.encode(errors="backslashreplace"))


def say_once(topic: str, text: str, rank: int | None = None) -> None:
    """Say `text`, unless another process under the same launcher has spoken on `topic`."""
    if mark(topic):
        say(text, rank)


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
