"""Runs the doctor's exercises on the job's device, each in each dtype as a step of its own.

It is a process of its own, so that a device that crashes does not take the doctor with it.
"""

import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import torch

from probe_agent.cli.doctor.report import Device, Outcome, Record, Run
from probe_agent.cli.doctor.workload import Exercise, exercises_for
from probe_agent.pytorch.hooks.modes import unseen
from probe_agent.pytorch.online.capture import Capture
from probe_agent.pytorch.operators import Operator
from probe_agent.settings import Settings
from probe_proto.errors import UsageError
from probe_proto.torch_precision import fuses_lazily, precision_flags
from probe_proto.torch_values import dtype_name

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# How PyTorch, torch_npu and CANN say that there is no kernel for a call.
_REFUSAL = re.compile(
    r"support|not implemented|not in libopapi|cannot find bin|AclNN_Parameter_Error", re.IGNORECASE
)
_WORDS_AT_EACH_END = 25


class _CountingCapture(Capture):
    """A capture that tells how many kernels it has seen on the device, and their schemas."""

    def __init__(self, settings: Settings, launched: bool, manual: bool) -> None:
        self.schemas: dict[str, str] = {}
        super().__init__(settings, launched, manual)

    @property
    def kernels(self) -> int:
        return self._kernels.seen

    def before_kernel(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Callable[[object], None] | None:
        before = self.kernels
        after = super().before_kernel(operator, args, kwargs)
        if self.kernels > before:
            self.schemas[operator.name] = operator.schema
        return after


def _find_device() -> torch.device:
    if importlib.util.find_spec("torch_npu"):
        try:
            importlib.import_module("torch_npu")
        except (ImportError, OSError, RuntimeError) as error:
            raise UsageError(
                f"torch_npu is installed but cannot be loaded ({_cause(error)}); source CANN's "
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


def _describe(place: torch.device) -> Device:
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


def _synchronize(place: torch.device) -> None:
    if place.type != "cpu":
        getattr(torch, place.type).synchronize()


def _is_sound(place: torch.device) -> bool:
    """Whether the device still works. After some failures, every later kernel fails too."""
    try:
        with unseen():
            _synchronize(place)
            return bool((torch.ones(1).to(place) + 1).cpu().isfinite())
    except RuntimeError:
        return False


def _cause(error: Exception) -> str:
    """Return both ends of the text: the call that failed, and what CANN said of it."""
    words = str(error).split() or [type(error).__name__]
    if len(words) > 2 * _WORDS_AT_EACH_END:
        words[_WORDS_AT_EACH_END:-_WORDS_AT_EACH_END] = ["..."]
    return " ".join(words)


def _perform(
    exercise: Exercise, place: torch.device, dtype: torch.dtype, capture: _CountingCapture
) -> tuple[Outcome, str]:
    def values(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        with unseen():
            return torch.randn(shape).to(dtype).to(place)

    if not exercise.is_in_build:
        return Outcome.ABSENT, ""
    torch.manual_seed(0)
    try:
        before = capture.kernels
        result = exercise.run(lambda *shape: values(*shape).requires_grad_())
        if (forward := capture.kernels) == before:
            return Outcome.UNSEEN, "forward"
        lacks_backward = result is not None and exercise.fused and not _has_derivative(result)
        if result is not None and not lacks_backward:
            result.backward(values(*result.shape, dtype=result.dtype))
            if capture.kernels == forward:
                return Outcome.UNSEEN, "backward"
        _synchronize(place)
    except Exception as error:
        refused = isinstance(error, NotImplementedError) or _REFUSAL.search(str(error))
        if not refused and (sidecar := capture.task.sidecar) is not None:
            sidecar.drop_pending()  # Or what a kernel that has failed left behind is judged.
        outcome = Outcome.UNSUPPORTED if refused and _is_sound(place) else Outcome.FAILED
        return outcome, _cause(error)
    return Outcome.FORWARD_ONLY if lacks_backward else Outcome.RAN, ""


def _has_derivative(result: torch.Tensor) -> bool:
    return result.grad_fn is not None and "NotImplemented" not in result.grad_fn.name()


def _perform_all(settings: Settings, record: Record, path: Path) -> None:
    place = _find_device()
    record.device = _describe(place)
    plan = list(product(exercises_for(place.type), _DTYPES))
    record.runs = [Run(each.name, dtype_name(dtype), each.fused) for each, dtype in plan]
    capture = _CountingCapture(settings, launched=False, manual=True)
    capture.resume()
    record.schemas = capture.schemas
    for run, (exercise, dtype) in zip(record.runs, plan, strict=True):
        run.outcome, run.cause = Outcome.FAILED, "the process ended in it"
        record.save(path)
        run.outcome, run.cause = _perform(exercise, place, dtype, capture)
        if run.outcome is Outcome.FAILED and not _is_sound(place):
            break
        capture.step()
    record.save(path)
    capture.close()


def main(settings: Settings, path: Path) -> None:
    record = Record()
    try:
        _perform_all(settings, record, path)
    except UsageError as error:
        record.problem = str(error)
        record.save(path)


if __name__ == "__main__":
    main(Settings.from_json(sys.argv[1]), Path(sys.argv[2]))
