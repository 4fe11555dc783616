"""Finds the device that the doctor tries, and tells what its errors mean."""

import importlib
import importlib.util
import os
import re
import sys
from contextlib import suppress

import torch

from probe_agent.cli.doctor.report import Device
from probe_agent.pytorch.hooks.modes import unseen
from probe_proto.errors import UsageError
from probe_proto.torch_precision import fuses_lazily, precision_flags

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# How PyTorch, torch_npu and CANN say that there is no kernel for a call.
_REFUSAL = re.compile(
    r"support|not implemented|not in libopapi|cannot find bin|AclNN_Parameter_Error", re.IGNORECASE
)
_WORDS_AT_EACH_END = 25


def find_device() -> torch.device:
    if importlib.util.find_spec("torch_npu"):
        try:
            importlib.import_module("torch_npu")
        except (ImportError, OSError, RuntimeError) as error:
            raise UsageError(
                f"torch_npu is installed but cannot be loaded ({cause_of(error)}); source CANN's "
                "set_env.sh"
            ) from None
    for name in ("npu", "cuda", "xpu"):
        if hasattr(torch, name) and getattr(torch, name).is_available():
            return torch.device(name)
        if name == "npu" and hasattr(torch, name):
            raise UsageError(
                "torch_npu is loaded but finds no NPU; see `npu-smi info`, and "
                "ASCEND_RT_VISIBLE_DEVICES"
            )
    return torch.device("cpu")


def describe(place: torch.device) -> Device:
    torch.empty(1, device=place)  # The chip is known only once it is in use.
    switches = precision_flags(place.type)
    device = Device(place.type, switches.pop("chip", ""), switches)
    if place.type == "npu":
        switches["lazy_fusion"] = str(fuses_lazily()).lower()
        switches["task_queue"] = os.environ.get("TASK_QUEUE_ENABLE", "1")
        for part in ("CANN", "DRIVER"):
            with suppress(AttributeError, RuntimeError):  # Old builds cannot tell.
                if version := sys.modules["torch_npu"].npu.utils.get_cann_version(part):
                    device.versions[part.lower()] = version
    elif place.type != "cpu":
        device.chip = getattr(torch, place.type).get_device_name()
    return device


def synchronize(place: torch.device) -> None:
    if place.type != "cpu":
        getattr(torch, place.type).synchronize()


def is_sound(place: torch.device) -> bool:
    """Whether the device still works. After some failures, every later kernel fails too."""
    try:
        with unseen():
            synchronize(place)
            return bool((torch.ones(1).to(place) + 1).cpu().isfinite())
    except RuntimeError:
        return False


def cause_of(error: Exception) -> str:
    """Return both ends of the text: the call that failed, and what CANN said of it."""
    words = str(error).split() or [type(error).__name__]
    if len(words) > 2 * _WORDS_AT_EACH_END:
        words[_WORDS_AT_EACH_END:-_WORDS_AT_EACH_END] = ["..."]
    return " ".join(words)


def is_refusal(error: Exception) -> bool:
    return isinstance(error, NotImplementedError) or bool(_REFUSAL.search(str(error)))
