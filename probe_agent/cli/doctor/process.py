"""Runs the doctor's exercises on the job's device, each in each dtype as a step of its own.

It is a process of its own, so that a device that crashes does not take the doctor with it.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import torch

from probe_agent.cli.doctor.device import (
    DTYPES,
    cause_of,
    describe,
    find_device,
    is_refusal,
    is_sound,
    synchronize,
)
from probe_agent.cli.doctor.report import Outcome, Record, Run
from probe_agent.cli.doctor.workload import Exercise, exercises_for
from probe_agent.pytorch.hooks.modes import unseen
from probe_agent.pytorch.online.capture import Capture
from probe_agent.pytorch.operators import Operator
from probe_agent.settings import Settings
from probe_proto.errors import UsageError
from probe_proto.torch_values import dtype_name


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
        synchronize(place)
    except Exception as error:
        refused = is_refusal(error)
        if not refused and (sidecar := capture.task.sidecar) is not None:
            sidecar.drop_pending()  # Or what a kernel that has failed left behind is judged.
        outcome = Outcome.UNSUPPORTED if refused and is_sound(place) else Outcome.FAILED
        return outcome, cause_of(error)
    return Outcome.FORWARD_ONLY if lacks_backward else Outcome.RAN, ""


def _has_derivative(result: torch.Tensor) -> bool:
    return result.grad_fn is not None and "NotImplemented" not in result.grad_fn.name()


def _perform_all(settings: Settings, record: Record, path: Path) -> None:
    place = find_device()
    record.device = describe(place)
    plan = list(product(exercises_for(place.type), DTYPES))
    record.runs = [Run(each.name, dtype_name(dtype), each.fused) for each, dtype in plan]
    capture = _CountingCapture(settings, launched=False, manual=True)
    capture.resume()
    record.schemas = capture.schemas
    for run, (exercise, dtype) in zip(record.runs, plan, strict=True):
        run.outcome, run.cause = Outcome.FAILED, "the process ended in it"
        record.save(path)
        run.outcome, run.cause = _perform(exercise, place, dtype, capture)
        if run.outcome is Outcome.FAILED and not is_sound(place):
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
