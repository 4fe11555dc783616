"""The chip's state, and its arithmetic where that is not IEEE's."""

import os
from contextlib import contextmanager

import torch

KEEP_DTYPE, ALLOW_FP32_DOWN_PRECISION, USE_FP16, USE_HF32 = range(4)
_HF32_DROPPED_BITS = 12

options = {"ALLOW_CONV_HF32": "enable", "ALLOW_MATMUL_HF32": "disable"}
soc_version = 220  # Ascend 910B1
generator = torch.Generator()
saturates = os.environ.get("SIMULATED_NPU_SATURATES") == "1"
overflowed = False


def cube_input(tensor, unit):
    """Return `tensor` as the matrix unit reads it. `unit` is CONV or MATMUL."""
    if tensor.dtype != torch.float32:
        return tensor
    hf32 = options[f"ALLOW_{unit}_HF32"] == "enable"
    fp16 = options.get("ACL_PRECISION_MODE") == "allow_fp32_to_fp16"
    implied = (KEEP_DTYPE, USE_FP16, USE_HF32, ALLOW_FP32_DOWN_PRECISION)[2 * hf32 + fp16]
    math_type = int(options.get("CUBE_MATH_TYPE", implied)) if unit == "MATMUL" else implied
    if math_type == USE_FP16:
        return tensor.half().float()
    if math_type not in (USE_HF32, ALLOW_FP32_DOWN_PRECISION):
        return tensor
    bits = tensor.contiguous().view(torch.int32) + (1 << _HF32_DROPPED_BITS - 1)
    return (bits >> _HF32_DROPPED_BITS << _HF32_DROPPED_BITS).view(torch.float32)


def saturate(output):
    global overflowed
    if saturates and output.is_floating_point() and not output.isfinite().all():
        overflowed = True
        output.nan_to_num_()  # NaN becomes 0, and infinity the largest number.


@contextmanager
def drawing():
    """Let the CPU's kernels draw from the device's generator."""
    host_state = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)
