"""`torch.npu`."""

import contextlib
import enum
import functools
import types

import torch

from torch_npu import chip
from torch_npu.streams import (  # noqa: F401
    Event,
    NPUGraph,
    Stream,
    current_stream,
    default_stream,
    graph,
    is_current_stream_capturing,
    stream,
    synchronize,
)

CubeMathType = enum.IntEnum(
    "CubeMathType", "KEEP_DTYPE ALLOW_FP32_DOWN_PRECISION USE_FP16 USE_HF32 USE_FP32_ADD", start=0
)
_initialized = True


class _Unit:
    def __init__(self, option):
        self._option = option

    @property
    def allow_hf32(self):
        return chip.options[self._option] == "enable"

    @allow_hf32.setter
    def allow_hf32(self, allowed):
        chip.options[self._option] = "enable" if allowed else "disable"


class _Matmul(_Unit):
    @property
    def cube_math_type(self):
        code = chip.options.get("CUBE_MATH_TYPE")
        return code and CubeMathType(int(code))

    @cube_math_type.setter
    def cube_math_type(self, math_type):
        chip.options["CUBE_MATH_TYPE"] = str(math_type.value)


conv = _Unit("ALLOW_CONV_HF32")
matmul = _Matmul("ALLOW_MATMUL_HF32")


def set_option(options):
    chip.options.update(options)


def set_compile_mode(jit_compile=False):
    set_option({"jitCompile": "enable" if jit_compile else "disable"})


def is_jit_compile_false():
    return chip.options.get("jitCompile") != "enable"


def set_sync_debug_mode(mode):
    Stream.debug_mode = {"default": 0, "warn": 1, "error": 2}[mode]


def get_sync_debug_mode():
    return Stream.debug_mode


def is_available():
    return True


is_initialized = is_bf16_supported = is_available


def device_count():
    return 1


def current_device():
    return 0


def set_device(device):
    if device not in (0, "npu", "npu:0", torch.device("npu"), torch.device("npu:0")):
        raise ValueError(f"there is one simulated device, so not {device!r}")


def device(index):
    return contextlib.nullcontext()


def get_device_name(device=None):
    return "Simulated NPU"


def _is_in_bad_fork():
    return False


def manual_seed(seed):
    chip.generator.manual_seed(seed ^ 0x910B)  # Or it would repeat the host's numbers.


manual_seed_all = manual_seed


def get_rng_state(device="npu"):
    return chip.generator.get_state()


def set_rng_state(state, device="npu"):
    chip.generator.set_state(state)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def get_npu_overflow_flag():
    if not chip.saturates:
        raise RuntimeError("there is no overflow flag outside saturation mode")
    return bool(torch.ops.npu.npu_get_float_status(torch.zeros(8).npu()).cpu()[0])


def clear_npu_overflow_flag():
    torch.ops.npu.npu_clear_float_status(torch.zeros(8).npu())


utils = types.SimpleNamespace(
    is_support_inf_nan=lambda: not chip.saturates,
    get_npu_overflow_flag=get_npu_overflow_flag,
    clear_npu_overflow_flag=clear_npu_overflow_flag,
)
amp = types.SimpleNamespace(
    autocast=functools.partial(torch.autocast, "npu"),
    GradScaler=functools.partial(torch.amp.GradScaler, "npu"),
)
