"""The device at hand, on which calls are run again."""

import importlib
from dataclasses import dataclass
from importlib import util

import torch

from probe_proto.errors import UsageError
from probe_proto.torch_precision import precision_flags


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


def select_device(name: str, jit_compile: bool) -> Device:
    """Make a device current: `npu:1`, `cpu`, or `1` for an NPU, else a GPU, else the CPU."""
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
        return Device(torch.device("cpu"), precision_flags(kind))
    if (index := int(number or 0)) >= (count := _count(kind)):
        raise UsageError(
            f"-d {name}: this machine has {count} of the kind {kind}, numbered from 0; choose one "
            "that it has, or `-d cpu`"
        )
    module, place = getattr(torch, kind), torch.device(kind, index)
    module.set_device(place)
    if kind == "npu":
        module.set_compile_mode(jit_compile=jit_compile)
        if hasattr(module, "config"):
            module.config.allow_internal_format = jit_compile
    return Device(place, precision_flags(kind))


def _count(kind: str) -> int:
    module = getattr(torch, kind, None)
    return int(module.device_count()) if module is not None and module.is_available() else 0
