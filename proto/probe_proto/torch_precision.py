"""The precision that PyTorch's devices are set to, as a call's `precision` states it."""

import contextlib
import os
import sys
from collections.abc import Callable
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch

from probe_proto.torch_values import dtype_name

_FIRST_CHIP_WITH_HF32 = 220  # Ascend 910B1, among torch_npu's SoC versions.
_KEEP_DTYPE, _ALLOW_FP32_DOWN_PRECISION, _USE_FP16, _USE_HF32 = range(4)  # aclCubeMathType


def _backend(path: str) -> Any:
    return attrgetter(path)(torch)


def _fp32_format(new: str, old: str = "") -> Callable[[], str]:
    """torch 2.9 replaced `allow_tf32`, and reading the old flag raises once the new is set."""
    # It is behind `backends.<new>.fp32_precision`, which takes several times as long.
    if getter := getattr(torch._C, "_get_fp32_precision_getter", None):
        backend, _, operation = new.replace("cudnn", "cuda").partition(".")
        return partial(getter, backend, operation)
    return lambda: "tf32" if old and _backend(f"backends.{old}.allow_tf32") else "ieee"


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


def _chip() -> str:
    """Return the SoC's name. Asking torch_npu for it earlier would initialise the device."""
    if not _backend("npu.is_initialized")():
        raise RuntimeError("no NPU is in use yet")
    return _name_of_chip()


@cache
def _name_of_chip() -> str:
    return str(_backend("npu.get_device_name")())


@cache
def fuses_lazily() -> bool:
    """Whether torch_npu was asked to fuse neighbouring kernels, which needs its task queue."""
    asked = os.environ.get("TORCH_NPU_LAZY_FUSION", "").lower().split()
    return bool({"true", "on", "1"} & set(asked)) and os.environ.get("TASK_QUEUE_ENABLE") != "0"


class _CompatibleImpl:
    """Whether torch_npu's kernels are sure to follow PyTorch's, as its switch asks them to.

    Each of its wrappers reads the switch at its own first call, and keeps the answer. So once the
    switch has been off, turning it on may change nothing.
    """

    _always_on = True

    def __call__(self) -> str:
        self._always_on &= bool(_backend("npu.are_compatible_impl_enabled")())
        return str(self._always_on).lower()


_FLAGS: dict[str, dict[str, Callable[[], str]]] = {
    "cpu": {
        "matmul_fp32": _fp32_format("mkldnn.matmul"),
        "conv_fp32": _fp32_format("mkldnn.conv"),
        "rnn_fp32": _fp32_format("mkldnn.rnn"),
        # It decides the order of a packed int4 weight.
        "cpu_capability": cache(lambda: str(_backend("backends.cpu.get_cpu_capability")())),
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
        "chip": _chip,
        "compatible_impl": _CompatibleImpl(),
    },
}


def precision_flags(device_type: str) -> dict[str, str]:
    """Return the flags in force. One that this release of the framework lacks is left out."""
    flags = {
        "default_dtype": dtype_name(torch.get_default_dtype()),
        "deterministic": "true" if torch.are_deterministic_algorithms_enabled() else "false",
    }
    for name, read in _FLAGS.get(device_type, {}).items():
        try:
            flags[name] = "ieee" if (value := read()) == "none" else value
        except (AttributeError, RuntimeError):
            continue
    return flags
