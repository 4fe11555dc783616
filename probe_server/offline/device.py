"""The device at hand, on which calls are run again."""

import contextlib
import importlib
import sys
from dataclasses import dataclass
from importlib import util
from typing import Any

import torch

from probe_proto.errors import UsageError

_FIRST_CHIP_WITH_HF32 = 220  # Ascend 910B1, among torch_npu's SoC versions.


@dataclass(frozen=True)
class Device:
    place: torch.device
    precision: dict[str, str]

    @property
    def is_host(self) -> bool:
        return self.place.type == "cpu"

    def synchronize(self) -> None:
        if not self.is_host:
            getattr(torch, self.place.type).synchronize()

    def seed(self, number: int) -> None:
        """`torch.manual_seed` would take a millisecond over devices that are not there."""
        torch.default_generator.manual_seed(number)
        if not self.is_host:
            getattr(torch, self.place.type).manual_seed(number)

    def is_sound(self) -> bool:
        """After some failures, every later kernel of the process fails too."""
        try:
            self.synchronize()
            return bool((torch.ones(1).to(self.place) + 1).cpu().isfinite())
        except RuntimeError:
            return False


def select(name: str, jit_compile: bool) -> Device:
    """`name` is like `npu:1`, `cpu`, or `1` for an NPU, else a GPU, else the CPU."""
    kind, _, number = ("", "", name) if name.isdigit() else name.partition(":")
    if kind in ("", "npu") and util.find_spec("torch_npu"):
        try:
            importlib.import_module("torch_npu")
        except Exception as error:
            raise UsageError(
                f"torch_npu is installed but cannot be loaded ({error}); source CANN's "
                "set_env.sh, or check on the CPU with `-d cpu`"
            ) from None
    kind = kind or next((each for each in ("npu", "cuda") if _count(each)), "cpu")
    if kind == "cpu":
        return Device(torch.device("cpu"), {})
    if (index := int(number or 0)) >= (count := _count(kind)):
        raise UsageError(
            f"-d {name}: this machine has {count} of the kind {kind}, numbered from 0; choose one "
            "that it has, or `-d cpu`"
        )
    module, place = getattr(torch, kind), torch.device(kind, index)
    module.set_device(place)
    if kind == "cuda":
        return Device(place, _cuda_precision())
    module.set_compile_mode(jit_compile=jit_compile)
    if hasattr(module, "config"):
        module.config.allow_internal_format = jit_compile
    return Device(place, _npu_precision(module))


def _count(kind: str) -> int:
    module = getattr(torch, kind, None)
    return int(module.device_count()) if module is not None and module.is_available() else 0


def _cuda_precision() -> dict[str, str]:
    """A worker leaves PyTorch's defaults as they are."""
    sums = dict.fromkeys(("float16_partial_sums", "bfloat16_partial_sums"), "true")
    matmul = "tf32" if torch.get_float32_matmul_precision() != "highest" else "ieee"
    return {"matmul_fp32": matmul, "conv_fp32": "tf32", "rnn_fp32": "tf32", **sums}


def _npu_precision(npu: Any) -> dict[str, str]:
    flags, has_hf32 = {}, True
    with contextlib.suppress(AttributeError, RuntimeError):
        has_hf32 = sys.modules["torch_npu"]._C._npu_get_soc_version() >= _FIRST_CHIP_WITH_HF32
    for unit in ("matmul", "conv"):
        shortened = "hf32" if getattr(getattr(npu, unit, None), "allow_hf32", False) else "ieee"
        flags[f"{unit}_fp32"] = shortened if has_hf32 else "fp16"
    with contextlib.suppress(AttributeError, RuntimeError):
        flags["saturation"] = str(not npu.utils.is_support_inf_nan()).lower()
    return flags
