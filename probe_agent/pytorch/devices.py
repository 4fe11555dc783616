"""What the job's devices are, and the precision that they are set to."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch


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
        "matmul_fp32": lambda: "hf32" if _backend("npu.matmul.allow_hf32") else "ieee",
        "conv_fp32": lambda: "hf32" if _backend("npu.conv.allow_hf32") else "ieee",
        "cube_math_type": _setting("npu.matmul.cube_math_type"),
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
