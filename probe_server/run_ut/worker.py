"""A worker process. It reads tasks from standard input, and writes a line for each event.

Its lines go to a descriptor of their own, since drivers print to standard output.
"""

import contextlib
import ctypes
import gc
import json
import os
import resource
import signal
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from typing import TextIO

from probe_proto.errors import UsageError
from probe_server.run_ut.messages import Setup, Task
from probe_server.verdict.outcome import Method

_PR_SET_PDEATHSIG = 1


def main(events: TextIO, setup: Setup) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # If memory runs out, lose one call and not the report.
        Path("/proc/self/oom_score_adj").write_text("1000")
    warnings.simplefilter("ignore")
    if setup.device == "cpu":  # Or torch loads an installed torch_npu, which fails without CANN.
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    last = time.monotonic()

    def say(line: str) -> None:
        nonlocal last
        last = time.monotonic()
        print(line, file=events, flush=True)

    def on_progress() -> None:
        if time.monotonic() - last > 1:
            say("{}")

    try:
        gc.disable()  # Importing torch makes a million objects, none of which is garbage.
        import torch

        from probe_server.diagnosis.diagnose import Diagnoser
        from probe_server.run_ut import check, device
        from probe_server.run_ut.judge_entry import EntryJudge

        gc.freeze()
        gc.enable()
        torch.set_num_threads(setup.threads)
        torch.ones(1).numpy()  # It fails beside a NumPy that torch was not built for.
        chosen = device.select(setup.device, setup.jit_compile)
    except UsageError as error:
        return say(json.dumps({"refused": str(error)}))
    except Exception as error:
        return say(json.dumps({"refused": _cannot_start(error)}))
    say(json.dumps({"ready": str(chosen.place)}))
    make_judge = partial(
        EntryJudge, setup, Diagnoser(Method(setup.standard), on_progress), on_progress
    )
    for line in sys.stdin.buffer:
        failed = False
        for answer in check.answers(Task(*json.loads(line)), setup, chosen, make_judge):
            failed |= any(not part.origin for part in answer.parts)
            say(answer.encode())
        say(json.dumps({"done": not failed or chosen.is_sound()}))


def _cannot_start(error: Exception) -> str:
    """torch wraps the failure of a backend that it loads by itself, so the causes are told too."""
    causes: list[str] = []
    cause: BaseException | None = error
    while cause is not None:
        causes.append(f"{type(cause).__name__}: {' '.join(str(cause).split())[:300]}")
        cause = cause.__cause__
    remedy = f"check that `{sys.executable} -c 'import torch; torch.ones(1).numpy()'` works"
    if any("torch_npu" in text for text in causes):
        remedy = "source CANN's set_env.sh, or check on the CPU with `-d cpu`"
    return f"a worker could not start ({', from '.join(causes)}); {remedy}"
