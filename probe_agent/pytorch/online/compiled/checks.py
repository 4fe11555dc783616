"""What the checks of whole graphs and of generated kernels share: their way into the task."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from probe_agent.online.task import OnlineTask
from probe_agent.pytorch import compat, graph_captures
from probe_agent.pytorch.hooks.labels import Labels, Place
from probe_agent.pytorch.hooks.modes import unseen
from probe_agent.pytorch.hooks.threads import current
from probe_agent.pytorch.online.kernels import Kernels
from probe_agent.pytorch.online.pending_calls import largest_call
from probe_agent.runtime.job_errors import working_time
from probe_proto.call import Call, Fate, Site
from probe_proto.graph import COMPILED

Result = TypeVar("Result")
MOST_SAMPLED_BYTES, _MOST_BYTES = 256 << 20, 2 << 30
_COMPUTED_PER_SENT_BYTE = 8
UNSEEN = "the job runs compiled code, whose generated kernels are not seen; "
REMEDY = "to check the model, run it with TORCHDYNAMO_DISABLE=1"


class Limit(NamedTuple):
    """How many bytes a call may have, and how many its replay may compute."""

    sent: int
    computed: int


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

    def limit(self, hidden_on: str | None = None) -> Limit:
        """Return that of one call. It is `hidden_on` a device if nothing else checks its kernels.

        Any other large call would keep the server from the kernels, which it judges more tightly.
        """
        task = self.task
        sent = _MOST_BYTES if task.checks_all else MOST_SAMPLED_BYTES
        computed = _COMPUTED_PER_SENT_BYTE * sent
        if hidden_on is not None:
            sent = max(sent, largest_call(task, hidden_on))
        if (server := task.capabilities) is not None:
            sent = min(sent, server.call_bytes)
        return Limit(sent, computed)

    def has_reference(self, operator: str) -> bool:
        """Until a server has said, those of PyTorch and torch_npu are taken to have one."""
        if (server := self.task.capabilities) is not None and not operator.startswith("prims."):
            return server.has_reference(operator)
        return operator.startswith(("aten.", "prims.", "npu.", "atb."))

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


def too_large(limit: Limit, checks_all: bool) -> str:
    remedy = "" if checks_all else "; --coverage all takes more"
    sent, computed = (f"{size >> 20:,} MiB" for size in limit)
    return f"its tensors come to over {sent}, or those that it computes to over {computed}{remedy}"
