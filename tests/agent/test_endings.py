"""How a process ends is learnt without changing it."""

import pytest

from tests.support.processes import run

PROGRAM = """
import atexit, signal, sys
from probe_agent.runtime import endings
status, signals = endings.ExitStatus(), endings.Signals()
if sys.argv[1] == "watched":
    status.watch(), signals.watch()
atexit.register(lambda: print(signals.describe() or status.describe()))
"""
CAUGHT = "try: {}\nexcept BaseException as error: getattr(error, 'code', None)"


@pytest.mark.parametrize(
    ("ending", "told"),
    [
        ("sys.exit()", ""),
        ("raise SystemExit(0)", ""),
        (CAUGHT.format("sys.exit(3)"), ""),
        ("sys.last_value = OSError(); sys.exit(0)", ""),  # As after one of pytest's xfails.
        ("signal.signal(14, lambda *_: 0); signal.raise_signal(14)", ""),
        ("sys.exit(3)", "exited with status 3"),
        ("raise SystemExit('no data')", "exited with status 1"),
        ("exit(-1)", "exited with status 255"),
        ("1 / 0", "raised ZeroDivisionError"),
        ("signal.raise_signal(2)", "was interrupted by SIGINT"),
        (CAUGHT.format("signal.raise_signal(2)"), "was interrupted by SIGINT"),
        ("signal.signal(15, lambda *_: 0); signal.raise_signal(15)", "was interrupted by SIGTERM"),
    ],
)
def test_the_ending_is_told_and_stays_the_same(ending, told):
    watched, alone = (run("python", "-c", PROGRAM + ending, how) for how in ("watched", "alone"))
    assert watched.stdout.removeprefix("the job ") == f"{told}\n"
    assert (watched.returncode, watched.stderr) == (alone.returncode, alone.stderr)


def test_the_jobs_own_wakeup_descriptor_is_left_alone():
    program = """
import os, signal
from probe_agent.runtime.endings import Signals
own = os.pipe2(os.O_NONBLOCK)[1]
before, after = Signals(), Signals()
before.watch(), signal.set_wakeup_fd(own), after.watch(), after.remove(), before.remove()
print(signal.set_wakeup_fd(-1) == own)
"""
    assert run("python", "-c", program).stdout == "True\n"
