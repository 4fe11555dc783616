"""Runs a call again on its device, to find a fault that comes and goes, and whose it is.

A **rerun** works on copies of the call's inputs. It runs the kernel many times, and keeps in one
result each element that differed from the first run's. So the bytes of one call stand for all those
runs, and nothing waits for the device. Only the server says whether that result is wrong.

A suspect's call gets two. One on the same inputs shows whether the fault repeats. One on random
numbers is a **trial**, which can be compared with other ranks' whatever their data. With no
suspect, a product gets the first kind now and then, where that is much cheaper than another call.
"""

import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from probe_agent.online.scheduler import BYTES_PER_CALL
from probe_agent.online.task import OnlineTask
from probe_agent.pytorch import devices
from probe_agent.pytorch.hooks.dispatch_keys import run_kernel
from probe_agent.pytorch.online import downloads
from probe_agent.pytorch.online.kernel_sender import After, KernelSender
from probe_agent.pytorch.online.rerunnable import (
    FLOATS,
    Arguments,
    is_plain,
    is_product,
    overload_of,
)
from probe_agent.pytorch.operators import Operator
from probe_agent.runtime.job_errors import pass_on_if_the_jobs
from probe_proto.call import Site
from probe_proto.torch_values import tensors_in

# A rerun has as many runs as fit in this time, within these bounds.
_SECONDS = 0.03
_LEAST_RUNS, _MOST_RUNS = 2, 32
# Of a call's inputs and outputs.
_MOST_BYTES = 256 << 20
# The call and its two reruns must fit in the pinned pool, since a full one is waited for.
_CALLS_IN_THE_POOL = 5
# A rerun holds the inputs twice at most, and the outputs four times. The rest is for workspaces.
_ROOM_PER_BYTE = 5
# Naming a card takes far more trials than reruns on the same inputs. So after an operator's first
# calls, only this share of them has both.
_FIRST_CALLS, _SHARE_REPEATED = 32, 0.25
# What sending a byte costs the job, by whether it is on the host.
_SECONDS_PER_BYTE = {True: 1e-9, False: 1e-10}
# With no suspect, reruns add this share to the cost of the products that are taken, and only where
# a run is this many times cheaper than sending a call.
_SHARE_OF_PRODUCTS = 0.5
_LEAST_GAIN = 4

Result = TypeVar("Result")


class Reruns:
    """The reruns of the calls that are taken. `Kernels` calls it from inside the dispatch mode."""

    def __init__(self, task: OnlineTask, sender: KernelSender) -> None:
        self._task = task
        self._sender = sender
        self._generators: dict[torch.device, torch.Generator] = {}
        self._dice = random.Random()
        self._earned = 0.0  # Seconds, for reruns with no suspect.

    def follow(
        self,
        send: After,
        operator: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        site: Site,
        device_type: str,
    ) -> After:
        """Return `send`, followed by the call's reruns if it is to have any."""
        task = self._task
        suspect = task.scrutinises and operator.name in task.scrutiny.operators
        if not (suspect or (task.samples and is_product(operator) and not operator.written)):
            return send
        given = Arguments(operator, args, kwargs, device_type == "cpu")
        if not suspect:
            return partial(self._after_product, send, given, site, device_type)
        copies = None
        if operator.written and self._is_possible(given, device_type, given.written):
            copies = _contained(given, partial(given.copied, given.tensors))
        return partial(self._after_suspect, send, given, copies, site, device_type)

    def _after_product(
        self, send: After, given: Arguments, site: Site, device_type: str, result: object
    ) -> None:
        send(result)
        sidecar, outputs = self._task.sidecar, tensors_in(result)
        # A server that says nothing of itself would count a rerun as a call.
        if sidecar is None or sidecar.findings.capabilities is None:
            return
        if any(t.layout is not torch.strided or t.is_nested for t in (*given.tensors, *outputs)):
            return
        size, each = given.size + _size(outputs), given.seconds_per_run(outputs)
        sending = BYTES_PER_CALL * _SECONDS_PER_BYTE[True] + size * _SECONDS_PER_BYTE[given.on_host]
        if each * _LEAST_GAIN > sending:
            return
        cost = sending + each * _runs(each)
        self._earned = min(self._earned + _SHARE_OF_PRODUCTS * sending, max(cost, self._earned))
        if self._earned >= cost and self._is_possible(given, device_type, outputs):
            self._earned -= cost
            if copies := _contained(given, partial(given.copied, given.tensors)):
                _contained(given, partial(self._rerun, copies, site, device_type, each))

    def _after_suspect(
        self,
        send: After,
        given: Arguments,
        copies: Arguments | None,
        site: Site,
        device_type: str,
        result: object,
    ) -> None:
        send(result)
        began, task, outputs = time.perf_counter(), self._task, tensors_in(result)
        if not given.operator.written and self._is_possible(given, device_type, outputs):
            copies = _contained(given, partial(given.copied, given.tensors))
        calls = task.scrutiny.note_call(given.operator.name, rerun=copies is not None)
        if copies is not None:
            each = copies.seconds_per_run(outputs)
            has_trial = all(tensor.dtype in FLOATS for tensor in copies.tensors)
            if not has_trial or calls <= _FIRST_CALLS or self._dice.random() < _SHARE_REPEATED:
                _contained(given, partial(self._rerun, copies, site, device_type, each))
            if has_trial:
                _contained(
                    given, partial(self._rerun, copies, site, device_type, each, seeded=True)
                )
            if task.checks_all:
                task.scrutiny.spent += time.perf_counter() - began

    def _is_possible(
        self, given: Arguments, device_type: str, outputs: Sequence[torch.Tensor]
    ) -> bool:
        if overload_of(given.operator) is None or not given.can_be_copied():
            return False
        if not all(is_plain(output) for output in outputs if output.numel()):
            return False
        size, sidecar = given.size + _size(outputs), self._task.sidecar
        if size > _MOST_BYTES or sidecar is None or not sidecar.has_room():
            return False
        if given.on_host:
            return True
        # Where an overflow sets a flag, one of ours would make the job's scaler skip a step.
        if device_type not in downloads.DEVICE_TYPES or devices.saturates(device_type):
            return False
        if _CALLS_IN_THE_POOL * size > downloads.downloader().pool.capacity:
            return False
        try:
            devices.before_copies(device_type)
        except devices.CannotWait:
            return False
        return _ROOM_PER_BYTE * size <= _room_below_peak(given.tensors[0].device)

    def _rerun(
        self, copies: Arguments, site: Site, device_type: str, each: float, seeded: bool = False
    ) -> None:
        operator, runs = copies.operator, _runs(each)
        if seeded:
            copies.fill(self._generator(copies.tensors[0].device))
        amend = partial(replace, rerun=True, runs=runs, seeded=seeded)
        send = self._sender.begin(operator, copies.args, copies.kwargs, site, device_type, amend)
        send(_run_and_merge(copies, runs))
        if not copies.on_host:
            self._task.spend(each * runs)
            self._task.scrutiny.spent += each * runs if self._task.checks_all else 0.0

    def _generator(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(
                self._dice.getrandbits(31)
            )
        return self._generators[device]


def _run_and_merge(copies: Arguments, runs: int) -> object:
    """Return the first run's result, with each element that a later run gave otherwise."""
    before = copies.copied(copies.written)
    result, firsts = _run(copies)
    merged = list(firsts)
    for _ in range(runs - 1):
        for index, output in enumerate(_run(before.copied(before.written))[1]):
            merged[index] = torch.where(output != firsts[index], output, merged[index])
    for first, values in zip(firsts, merged, strict=True):
        first.copy_(values)
    return result


def _run(copies: Arguments) -> tuple[object, list[torch.Tensor]]:
    """Return the result, and the outputs that can be compared."""
    result = run_kernel(overload_of(copies.operator), (), copies.args, copies.kwargs)
    outputs = {id(output): output for output in tensors_in(result, copies.written)}.values()
    return result, [output for output in outputs if output.dtype in FLOATS and output.numel()]


def _contained(given: Arguments, work: Callable[[], Result]) -> Result | None:
    """Return None if it fails, as for want of memory. The failures of the job's kernels pass."""
    results: list[Result] = []

    def attempt() -> None:
        try:
            results.append(work())
        except RuntimeError as error:
            pass_on_if_the_jobs(error)
            lacks_memory = "out of memory" in str(error) and "asynchronously" not in str(error)
            if not (given.on_host or lacks_memory):
                raise

    try:
        downloads.launch(attempt)
    except (MemoryError, RuntimeError) as error:
        pass_on_if_the_jobs(error)
    return results[0] if results else None


def _runs(seconds_per_run: float) -> int:
    return min(max(int(_SECONDS / seconds_per_run), _LEAST_RUNS), _MOST_RUNS)


def _size(tensors: Sequence[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _room_below_peak(device: torch.device) -> int:
    """Return the bytes that can be allocated with no rise in the job's peak."""
    statistics = getattr(torch, device.type).memory_stats_as_nested_dict(device)
    allocated = statistics.get("allocated_bytes", {}).get("all", {})
    return int(allocated.get("peak", 0) - allocated.get("current", 0))
