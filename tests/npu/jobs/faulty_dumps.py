"""Dumps a step of the Llama for each faulty kernel, and checks it on the same faulty device.

It prints what each origin blames. The check is `run-ut`'s, in this process to spare its starts.
"""

import importlib
import json
import sys
from pathlib import Path

from probe_agent.pytorch import PrecisionDebugger
from probe_server.verdict.outcome import Status, worst
from tests.cann import control
from tests.npu.jobs import training
from tests.server.run_ut.entries import check_here

# The API that each is to be blamed on, and the direction in which it shows first.
FAULTS = {
    "aclnnFlashAttentionScore@3": "Functional.scaled_dot_product_attention.forward",
    "aclnnFlashAttentionScoreGrad": "Functional.scaled_dot_product_attention.backward",
    "aclnnRmsNorm": "NPU.npu_rms_norm.forward",
    "aclnnRmsNormGrad": "NPU.npu_rms_norm.backward",
    "aclnnRotaryPositionEmbedding": "NPU.npu_rotary_mul.forward",
    "aclnnRotaryPositionEmbeddingGrad": "NPU.npu_rotary_mul.backward",
    "aclnnSwiGlu": "NPU.npu_swiglu.forward",
    "aclnnSwiGluGrad": "NPU.npu_swiglu.backward",
    "aclnnCrossEntropyLoss": "NPU.npu_cross_entropy_loss.forward",
    "aclnnCrossEntropyLossGrad": "NPU.npu_cross_entropy_loss.backward",
    "ApplyAdamW": "NPU.npu_apply_adam_w.forward",
}


def blamed(path):
    """Return, for each origin, the worst status of each API that did not pass."""
    found = {}
    for task, answer in check_here(path, "npu", drop_repeats=True):
        name = f"{task.operator}.{'backward' if answer.backward else 'forward'}"
        for part in answer.parts:
            for row in part.rows:
                if row.status is not Status.PASS:
                    statuses = found.setdefault(part.origin, {})
                    statuses[name] = worst([row.status, statuses.get(name, Status.PASS)])
    return found


if __name__ == "__main__":
    importlib.import_module("torch_npu")
    folder, results = Path(sys.argv[1]), {}
    debugger = PrecisionDebugger(task="tensor", dump_path=str(folder), level="L1")
    for fault in FAULTS:
        with control.planted(fault):
            debugger.start()
            training.train("llama", "bfloat16", "npu", steps=1)
            debugger.stop()
        debugger.step()
    for step, fault in enumerate(FAULTS):
        with control.planted(fault):
            results[fault] = blamed(folder / f"step{step}")
    print(json.dumps(results))
