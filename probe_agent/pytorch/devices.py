"""What the job's devices are, how to wait for them, and the precision that they are set to."""

import contextlib
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from probe_agent.interruptions import on_the_jobs_behalf

_FIRST_CHIP_WITH_HF32 = 220  # Ascend 910B1, among torch_npu's SoC versions.
_KEEP_DTYPE, _ALLOW_FP32_DOWN_PRECISION, _USE_FP16, _USE_HF32 = range(4)  # aclCubeMathType
_SYNC_IS_AN_ERROR = 2


def has_accelerator() -> bool:
    """`device_count` is asked, because `is_available` starts CUDA, which breaks a later fork."""
    for name in ("cuda", "xpu", torch._C._get_privateuse1_backend_name()):
        count = getattr(getattr(torch, name, None), "device_count", None)
        if count is not None and count() > 0:
            return True
    return False


def is_recording_graph(device_type: str) -> bool:
    """While a stream records a graph no kernel runs, and a copy to the host is an error."""
    capturing = getattr(getattr(torch, device_type, None), "is_current_stream_capturing", None)
    return capturing is not None and bool(capturing())


def forbids_waiting(device_type: str) -> bool:
    """Whether the job has asked for an exception whenever the host waits for the device."""
    mode = getattr(getattr(torch, device_type, None), "get_sync_debug_mode", None)
    return mode is not None and bool(mode() == _SYNC_IS_AN_ERROR)


def wait_for(places: Iterable[torch.device]) -> None:
    """Let the work on this thread's streams finish. Call it before reading a tensor.

    A kernel's failure surfaces at a later wait, and perhaps at only one. What is raised here
    therefore belongs to the job, unlike a failure of the copies that follow. Other streams are
    left alone: a collective on one of them may be waiting for what the job does next.
    """
    for place in places:
        current_stream = getattr(getattr(torch, place.type, None), "current_stream", None)
        if place.type != "cpu" and current_stream is not None:
            on_the_jobs_behalf(current_stream(place).synchronize)


def on_side_stream(device_type: str) -> bool:
    module = getattr(torch, device_type, None)
    default_stream = getattr(module, "default_stream", None)
    return module is not None and bool(
        default_stream and module.current_stream() != default_stream()
    )


def _backend(path: str) -> Any:
    value: Any = torch
    for name in path.split("."):
        value = getattr(value, name)
    return value


def _fp32_format(new: str, old: str = "") -> Callable[[], str]:
    """torch 2.9 replaced `allow_tf32`, and reading the old flag raises once the new is set."""

    def read() -> str:
        with contextlib.suppress(AttributeError):
            return str(_backend(f"backends.{new}.fp32_precision")).replace("none", "ieee")
        return "tf32" if old and _backend(f"backends.{old}.allow_tf32") else "ieee"

    return read


def _setting(path: str) -> Callable[[], str]:
    return lambda: str(_backend(path)).lower()


def _cube_format(unit: str) -> Callable[[], str]:
    """What an NPU's matrix unit may cut float32 to, worked out as torch_npu does for each call."""

    def read() -> str:
        has_hf32, mode = True, None
        with contextlib.suppress(AttributeError, KeyError):  # Neither has a public getter.
            extension = sys.modules["torch_npu"]._C
            mode = extension._npu_getOption("ACL_PRECISION_MODE")
            has_hf32 = extension._npu_get_soc_version() >= _FIRST_CHIP_WITH_HF32
        fp16 = mode == b"allow_fp32_to_fp16" or (not has_hf32 and mode != b"must_keep_origin_dtype")
        math_type = getattr(_backend(f"npu.{unit}"), "cube_math_type", None)  # Only matmul has it.
        if math_type is None and _backend(f"npu.{unit}.allow_hf32"):
            math_type = _ALLOW_FP32_DOWN_PRECISION if fp16 else _USE_HF32
        elif math_type is None:
            math_type = _USE_FP16 if fp16 else _KEEP_DTYPE
        if math_type == _ALLOW_FP32_DOWN_PRECISION:
            return "hf32" if has_hf32 else "fp16"
        return {_USE_FP16: "fp16", _USE_HF32: "hf32"}.get(math_type, "ieee")

    return read


_FLAGS: dict[str, dict[str, Callable[[], str]]] = {
    "cpu": {
        "matmul_fp32": _fp32_format("mkldnn.matmul"),
        "conv_fp32": _fp32_format("mkldnn.conv"),
        "rnn_fp32": _fp32_format("mkldnn.rnn"),
    },
    "cuda": {
        "matmul_fp32": _fp32_format("cuda.matmul", "cuda.matmul"),
        "conv_fp32": _fp32_format("cudnn.conv", "cudnn"),
        "rnn_fp32": _fp32_format("cudnn.rnn", "cudnn"),
        "float16_partial_sums": _setting(
            "backends.cuda.matmul.allow_fp16_reduced_precision_reduction"
        ),
        "bfloat16_partial_sums": _setting(
            "backends.cuda.matmul.allow_bf16_reduced_precision_reduction"
        ),
        "float16_accumulation": _setting("backends.cuda.matmul.allow_fp16_accumulation"),
    },
    "npu": {
        "matmul_fp32": _cube_format("matmul"),
        "conv_fp32": _cube_format("conv"),
        "saturation": lambda: str(not _backend("npu.utils.is_support_inf_nan")()).lower(),
        "jit_compile": lambda: str(not _backend("npu.is_jit_compile_false")()).lower(),
    },
}


def precision_flags(device_type: str) -> dict[str, str]:
    """Return the flags in force. One that this release of the framework lacks is left out."""
    flags = {
        "default_dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "deterministic": str(torch.are_deterministic_algorithms_enabled()).lower(),
    }
    for name, read in _FLAGS.get(device_type, {}).items():
        with contextlib.suppress(AttributeError, RuntimeError):
            flags[name] = read()
    return flags
