"""Judges operators whose form depends on the chip, healthy and faulty, and runs their reproducers.

It takes a folder for those, and prints the outcome of each scene and the registered schemas.
"""

import contextlib
import importlib
import io
import json
import runpy
import sys
from pathlib import Path

import torch
from torch.nn import functional

from probe_server.diagnosis import Destination
from probe_server.diagnosis.diagnose import judge_and_diagnose
from probe_server.replay import npu
from probe_server.run_ut.execution import KernelRecorder, select_device
from probe_server.verdict.outcome import Method, Status
from tests.cann.control import planted


def random(*shape):
    return torch.randn(shape).npu()


def both_ways(function, *inputs):
    y = function(*(x.requires_grad_() for x in inputs))
    torch.autograd.grad(y, inputs, random(*y.shape))


def gelu():
    both_ways(functional.gelu, random(8, 64))


def batch_norm():
    def norm(x, weight, bias):
        return functional.batch_norm(x, random(4), random(4).abs(), weight, bias, training=True)

    both_ways(norm, random(4, 4, 6, 6) * 3, random(4), random(4))


def max_pool():
    both_ways(lambda x: functional.max_pool2d(x, 3, 2, 1), (random(2, 3, 12, 12) - 1).relu())


def log_sigmoid():
    both_ways(functional.logsigmoid, random(64))


def adam_w():
    scalars, state = (0.9, 0.99, 0.01, 0.1, 0.9, 0.99, 1e-8), [random(64).abs() for _ in range(3)]
    torch.ops.npu.npu_apply_adam_w(*scalars, random(64), None, False, False, out=state)


def rms_norm():
    both_ways(lambda *inputs: torch.ops.npu.npu_rms_norm(*inputs)[0], random(8, 64), random(64))


# Each chip has one of the kernels in a group.
FAULTS = {
    "aten.gelu.default": (gelu, "aclnnGelu aclnnGeluV2"),
    "aten.gelu_backward.default": (gelu, "aclnnGeluBackward aclnnGeluBackwardV2"),
    "aten.native_batch_norm.default": (batch_norm, "aclnnBatchNorm:1.03@4"),
    "aten.native_batch_norm_backward.default": (batch_norm, "aclnnBatchNormBackward"),
    "aten.max_pool2d_with_indices.default": (
        max_pool, "aclnnMaxPool2dWithMask aclnnMaxPool2dWithIndices",
    ),
    "aten.max_pool2d_with_indices_backward.default": (
        max_pool, "aclnnMaxPool2dWithMaskBackward aclnnMaxPool2dWithIndicesBackward",
    ),
    "aten.log_sigmoid_backward.default": (log_sigmoid, "aclnnLogSigmoidBackward"),
    "npu.npu_apply_adam_w.out": (adam_w, "ApplyAdamW aclnnApplyAdamW"),
    "npu.npu_rms_norm_backward.default": (rms_norm, "aclnnRmsNormGrad"),
}  # fmt: skip


def not_passed(scene, folder):
    """Return each such operator's status. Its reproducer goes into `folder`."""
    torch.manual_seed(0)
    with KernelRecorder(select_device("npu:0", jit_compile=False), copies=True) as recorder:
        scene()
    return {
        call.operator: row.status.value
        for call in recorder.calls
        for row in judge_and_diagnose(call, Method(), Destination(str(folder), "0"))
        if row.status is not Status.PASS
    }


def reproduced(script):
    sys.argv = [str(script)]
    with contextlib.redirect_stdout(io.StringIO()):
        return runpy.run_path(str(script))["main"]()


def outcomes(folder):
    healthy, faulty = {}, {}
    for scene in dict.fromkeys(scene for scene, _ in FAULTS.values()):
        healthy |= not_passed(scene, folder / "healthy")
    for operator, (scene, faults) in FAULTS.items():
        script = folder / operator / "reproducers_0" / f"{operator}.error" / "reproduce.py"
        with planted(*faults.split()):
            found = not_passed(scene, folder / operator)
            exits = [reproduced(script)] if script.exists() else []
        blamed = [name for name, status in found.items() if status == "error"]
        faulty[operator] = blamed, exits + [reproduced(script) for _ in exits]
    return {"healthy": healthy, "faulty": faulty}


def registered():
    names = (name.replace(".", "::") for name in npu.registry() if name.startswith("npu."))
    return [str(s) for name in names for s in torch._C._jit_get_schemas_for_operator(name)]


if __name__ == "__main__":
    importlib.import_module("torch_npu")
    print(json.dumps({**outcomes(Path(sys.argv[1])), "schemas": registered()}))
