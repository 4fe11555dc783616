"""What the checks of whole graphs and of generated kernels share: their way into the task."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import torch

from probe_agent.online.task import OnlineTask
from probe_agent.pytorch import compat, devices, graph_captures
from probe_agent.pytorch.hooks import gradients
from probe_agent.pytorch.hooks.labels import Labels, Place
from probe_agent.pytorch.hooks.modes import unseen
from probe_agent.pytorch.hooks.threads import current
from probe_agent.pytorch.online.downloads import DEVICE_TYPES, Download
from probe_agent.pytorch.online.kernels import Kernels
from probe_agent.pytorch.online.pending_calls import new_download, read_into, send_later
from probe_agent.runtime.job_errors import working_time
from probe_proto.call import Call, Fate, Site, Tensor
from probe_proto.graph import COMPILED

Result = TypeVar("Result")
# The server holds a graph's values in float64, and cannot judge it in blocks.
_MOST_SAMPLED_BYTES, _MOST_BYTES = 256 << 20, 2 << 30
UNSEEN = "the job runs compiled code, whose generated kernels are not seen; "
REMEDY = "to check the model, run it with TORCHDYNAMO_DISABLE=1"


class Host(Protocol):
    """The `Capture`."""

    paused: bool

    def before_api(self, function: Any, args: Any) -> None: ...
    def between_calls(self, function: Any) -> None: ...
    def note_copies(self) -> None: ...
    def note_model(self) -> None: ...
    def fail(self, error: BaseException) -> None: ...


class Checks:
    """Any thread that runs compiled code calls it."""

    def __init__(self, task: OnlineTask, labels: Labels, kernels: Kernels, host: Host) -> None:
        self.task, self.labels, self.kernels, self.host = task, labels, kernels, host

    @property
    def apply(self) -> bool:
        """Whether code that runs now is to be checked, in a window or when it is new."""
        task = self.task
        return task.in_chosen_step and not (task.is_off or task.over or self.host.paused)

    @property
    def most_bytes(self) -> int:
        """The limit on one call's tensors."""
        return _MOST_BYTES if self.task.checks_all else _MOST_SAMPLED_BYTES

    def too_large(self) -> str:
        remedy = "" if self.task.checks_all else f"; --coverage all takes {_MOST_BYTES >> 20} MiB"
        return f"its tensors come to over {self.most_bytes >> 20} MiB{remedy}"

    def contain(self, action: Callable[[], Result], charged: bool = True) -> Result | None:
        """Work on the job's tensors unseen, and let no error of ours out.

        What is done once for each graph is not `charged`, and nor is anything outside a window.
        """
        began, task = working_time(), self.task
        try:
            if not task.over:
                with unseen():
                    return action()
        except Exception as error:
            self.host.fail(error)
        finally:
            (task.spend if charged and task.wanted else task.note_overhead)(working_time() - began)
        return None

    def checked_device(self, tensors: Sequence[torch.Tensor]) -> str | None:
        """Return where a graph runs, if it is to be checked there now."""
        thread = current.thread
        if thread.in_own_kernel or compat.in_compiler() or graph_captures.under_way():
            return None
        if not self.task.streams:
            self.host.note_model()
        if (device_type := self.kernels.checked_device(tensors, {}, True)) is None:
            self.task.count(Fate.ON_HOST)
        return device_type

    def take(
        self, name: str, place: Place, backward: bool, signature: Hashable, early: bool
    ) -> Site | None:
        """Return the site of a call, if it is chosen. One that is `early` needs no window."""
        api = f"Compiled.{name}"
        number = next(self.labels.counters[api])
        site = Site(self.task.step, f"{api}.{number}", backward, place.module, place.source)
        taken = self.task.decide(
            site, place.modules, lambda: signature, operator(name), None, early
        )
        return site if taken else None

    def skip(self, name: str, site: Site, reason: str) -> None:
        with self.task.ordering:
            self.task.send(Call(operator(name), self.dated(site), unreadable=reason[:500]))

    def dated(self, site: Site) -> Site:
        """Another thread may have ended the step meanwhile. Hold the task's `ordering`."""
        return replace(site, step=self.task.step)

    def note_unseen(self, cause: str = "") -> None:
        """Report a run of compiled code that nothing checks."""
        reason = f"{UNSEEN}{cause}; {REMEDY}" if cause else UNSEEN + REMEDY
        if reason not in self.task.unseen and self.task.wanted:
            self.task.count(Fate.COMPILED)
        self.task.note_unseen(reason)


def operator(name: str) -> str:
    return f"{COMPILED}.{name}"


class Copies:
    """The tensors of one call, which are read at several times. A device's are not waited for."""

    def __init__(self, checks: Checks) -> None:
        self._checks = checks
        self._download: Download | None = None
        self._count = self._size = 0

    def read(self, tensor: torch.Tensor) -> Tensor:
        """Raises CannotWait."""
        if (device_type := tensor.device.type) in DEVICE_TYPES:
            devices.before_copies(device_type)
            self._download = self._download or new_download(self._checks.task)
            copy = read_into(self._download, tensor)
        else:
            copy = gradients.copy_to_host(tensor)
        self._count, self._size = self._count + 1, self._size + len(copy.data)
        return replace(copy, storage=self._count)

    def send(self, site: Site, build: Callable[[Site], Call]) -> None:
        """`build` is called once the copies have arrived."""
        task, download = self._checks.task, self._download
        with task.ordering:
            site = self._checks.dated(site)
            if download is None:
                task.send(build(site))
                return

            def complete() -> Call:
                download.complete()
                return build(site)

            send_later(task, download, complete, self._size)
        task.spend(download.device_seconds)
        self._checks.host.note_copies()
