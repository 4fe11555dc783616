"""One step of a model for each of its fused kernels, with that kernel's output 3% too large.

With `reproduce FOLDER`, it runs that job's reproducers on the faulty device and the healthy one.
"""

import contextlib
import importlib
import json
import runpy
import sys
from functools import partial
from pathlib import Path
from unittest import mock

from tests.cann import control
from tests.npu.jobs import training
from tests.npu.jobs.stage import perform

LLAMA, RESNET = ("llama", "bfloat16"), ("resnet", "float32")
# By the operator that is to be blamed.
FAULTS = {
    "npu.npu_fusion_attention_v3": (LLAMA, "aclnnFlashAttentionScore@3"),
    "npu.npu_fusion_attention_grad_v3": (LLAMA, "aclnnFlashAttentionScoreGrad"),
    "npu.npu_rms_norm": (LLAMA, "aclnnRmsNorm"),
    "npu.npu_rms_norm_backward": (LLAMA, "aclnnRmsNormGrad"),
    "npu.npu_rotary_mul": (LLAMA, "aclnnRotaryPositionEmbedding"),
    "npu.npu_rotary_mul_backward": (LLAMA, "aclnnRotaryPositionEmbeddingGrad"),
    "npu.npu_swiglu": (LLAMA, "aclnnSwiGlu"),
    "npu.npu_swiglu_backward": (LLAMA, "aclnnSwiGluGrad"),
    "npu.npu_cross_entropy_loss": (LLAMA, "aclnnCrossEntropyLoss"),
    "npu.npu_cross_entropy_loss_backward": (LLAMA, "aclnnCrossEntropyLossGrad"),
    "npu.npu_apply_adam_w": (LLAMA, "ApplyAdamW"),
    "aten.convolution": (RESNET, "aclnnConvolution"),
    "aten.convolution_backward": (RESNET, "aclnnConvolutionBackward@1"),
    "aten.native_batch_norm": (RESNET, "aclnnBatchNorm@2"),
    "aten.native_batch_norm_backward": (RESNET, "aclnnBatchNormBackward"),
    "aten.max_pool2d_with_indices": (RESNET, "aclnnMaxPool2dWithMask"),
    "aten.max_pool2d_with_indices_backward": (RESNET, "aclnnMaxPool2dWithMaskBackward"),
}


def train(model, fault):
    with control.planted(fault):
        training.train(*model, "npu", steps=1)


def status_of(script, *faults):
    """Return a reproducer's exit status."""
    arguments = mock.patch.object(sys, "argv", [script])
    with control.planted(*faults), arguments, contextlib.redirect_stdout(sys.stderr):
        try:
            runpy.run_path(script, run_name="__main__")
        except SystemExit as end:
            return end.code


def reproduce(folder):
    importlib.import_module("torch_npu")
    statuses = {}
    for finding in json.loads((folder / "summary.json").read_text())["findings"]:
        operator, script = finding["operator"].rpartition(".")[0], finding["reproducer"]
        if operator in FAULTS and script:
            script = str(folder.parent / script)
            statuses[operator] = status_of(script, FAULTS[operator][1]), status_of(script)
    print(json.dumps(statuses))


if __name__ == "__main__":
    if sys.argv[1] == "reproduce":
        reproduce(Path(sys.argv[2]))
    else:
        perform({operator: partial(train, *case) for operator, case in FAULTS.items()})
