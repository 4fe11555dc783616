"""Runs the function that each line of stdin names, and answers with a line of JSON."""

import importlib
import json
import os
import sys
import traceback

import mindspore

from probe_agent.mindspore import PrecisionDebugger
from probe_agent.runtime.lifecycle import Lifecycle

# Otherwise each wait for the pipeline spins for milliseconds on a busy machine.
mindspore.runtime.launch_blocking()
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)

for line in sys.stdin:
    name, arguments = json.loads(line)
    module, function = name.split(".")
    result = failure = None
    try:
        result = getattr(importlib.import_module(module), function)(*arguments)
        assert "torch" not in sys.modules
    except Exception:
        failure = traceback.format_exc()
    if Lifecycle.current is not None:
        Lifecycle.current.close()
    PrecisionDebugger._instance = None
    print(json.dumps([result, failure]), file=answers, flush=True)
