"""Level `L2`: MindSpore dumps the kernels of its graphs, or CANN those of one API call."""

import ctypes
from functools import partial
from typing import Any

import mindspore

from probe_agent.mindspore import runtime, values
from probe_agent.mindspore.dump import kernel_files
from probe_agent.mindspore.dump.kernel_files import KernelSettings
from probe_agent.mindspore.hooks import gradients
from probe_agent.mindspore.hooks.lifecycle import TaskObserver
from probe_agent.mindspore.hooks.wrappers import ApiCall, Leave
from probe_agent.runtime import log
from probe_agent.runtime.identity import Rank
from probe_agent.runtime.job_errors import on_the_jobs_behalf
from probe_agent.runtime.rank_state import RankState
from probe_proto.errors import UsageError

_CANN = "libascendcl.so"


class _KernelDumpState(RankState):
    """The rank and step of a kernel dump. Calls are wanted only to find the one in `list`."""

    def __init__(self, settings: KernelSettings) -> None:
        super().__init__(settings.dump.ranks, settings.dump.steps, runtime.find_rank)
        self.found = False
        self._api = settings.api

    @property
    def wanted(self) -> bool:
        return bool(self._api) and super().wanted

    def wants(self, step: int) -> bool:
        return bool(self._api) and super().wants(step)

    def finish(self, withdrawn: bool = False) -> None:
        if self._api and self.chosen and not (self.found or withdrawn):
            advice = "take its name from a dump at level L1"
            log.say(f"nothing was dumped: no call was {self._api}; {advice}", self.rank.number)
        self._stop()

    def fail(self, error: BaseException) -> None:
        if not self.finished:
            log.say(f"dumping is off, and the job goes on: {error}", self.rank.number)
            if not isinstance(error, OSError | UsageError):
                log.write_traceback(error)
        self._stop()

    def _on_join(self, before: Rank) -> None:
        """Nothing is open for a rank: MindSpore and CANN write the files."""

    def _after_last_step(self) -> None:
        """MindSpore counts the iterations of its graphs itself, so the task goes on."""


class KernelDump(TaskObserver[_KernelDumpState]):
    """Configures the dump of kernels, and turns CANN's on around one call, on the job's thread."""

    def __init__(self, settings: KernelSettings, launched: bool, manual: bool) -> None:
        """Raises UsageError."""
        self._settings = settings
        self._file = ""
        self._cann: Any = None
        self._configure()
        log.mark(log.JOINED)
        super().__init__(_KernelDumpState(settings), launched, manual)

    def resume(self) -> None:
        with self._guard():  # The job may have chosen its mode, or learnt its rank, only now.
            if not self.task.finished and not self._joined:
                self._configure()
        super().resume()

    def _configure(self) -> None:
        settings, on_cpu = self._settings, runtime.device_target() == "CPU"
        if settings.api:
            rank = runtime.find_rank()
            self._file = kernel_files.configure_api(settings, rank.number if rank.certain else None)
            return
        if on_cpu and settings.dump.task == "statistics":  # MindSpore would raise in the job.
            raise UsageError('MindSpore has no kernel statistics on a CPU; use task "tensor"')
        path = kernel_files.configure(settings, runtime.runs_whole_graphs())
        if path != self._file:
            idle = on_cpu and not runtime.in_graph_mode()
            remark = "; on a CPU it does so only in graph mode" if idle else ""
            log.say_once(path.rpartition("/")[2], f"MindSpore dumps as {path} says{remark}")
        self._file = path

    def _begin_api(self, call: ApiCall) -> Leave | None:
        name = self._numbered(call.label)
        if self._settings.api in (name, f"{name}.forward"):
            self._open_window()
            return lambda returned: self._close_window()
        if self._settings.api == f"{name}.backward" and runtime.records_gradients():
            runtime.wait()
            inputs = values.tensors_in([*call.args, *call.kwargs.values()])
            return partial(self._await_backward, gradients.Ends(inputs))
        return None

    def _await_backward(self, ends: gradients.Ends, returned: list[Any]) -> None:
        """Put the window around the first pass through the call's backward."""

        def begin() -> bool:
            self._open_window()
            return True

        runtime.wait()
        receiver = gradients.Receiver(lambda *_: self._close_window(), begin)
        ends.watch(values.tensors_in(returned), True, self._passes, receiver)

    def _open_window(self) -> None:
        """Have CANN dump every kernel that runs until `_close_window`."""
        self.task.found = True
        self._configure()
        try:
            self._cann = ctypes.CDLL(_CANN)
        except OSError:
            raise UsageError(f"dumping one call's kernels needs an NPU, and {_CANN}") from None
        on_the_jobs_behalf(mindspore.runtime.synchronize)
        self._call_cann("aclmdlInitDump")
        try:
            self._call_cann("aclmdlSetDump", self._file.encode())
        except UsageError:
            self._cann.aclmdlFinalizeDump()
            raise

    def _close_window(self) -> None:
        try:
            on_the_jobs_behalf(mindspore.runtime.synchronize)
        finally:
            self._call_cann("aclmdlFinalizeDump")

    def _call_cann(self, name: str, *arguments: bytes) -> None:
        if status := getattr(self._cann, name)(*arguments):
            raise UsageError(f"CANN's {name} gave the error {status}; see its log")
