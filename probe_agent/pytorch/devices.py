"""What the job's devices are, and how to wait for them."""

import warnings
from collections.abc import Iterable
from functools import cache

import torch

from probe_agent.pytorch import compat, graph_captures, npu_graphs
from probe_agent.runtime import job_errors, log
from probe_proto.torch_precision import fuses_lazily, precision_flags

_SYNC_IS_AN_ERROR = 2


class CannotWait(RuntimeError):
    """A wait for the device, or a copy from it, that would harm the job. The text says why."""


def has_accelerator() -> bool:
    """Answer without `device_count` or `is_available`.

    Both start the runtime in some releases, or keep their answer for good, though the job may
    yet fork or choose its visible devices.
    """
    if hasattr(torch, compat.plugin_backend_name()):
        return True  # Such as torch_npu, which is loaded only where its runtime is.
    if compat.HAS_XPU or torch.version.hip:
        return True
    if not torch.backends.cuda.is_built():
        return False
    with warnings.catch_warnings():  # It remarks on a missing driver.
        warnings.simplefilter("ignore")
        return compat.cuda_device_count() > 0


@cache
def saturates(device_type: str) -> bool:
    """Whether an overflow gives the largest number, and sets a flag that the job's scaler reads."""
    return precision_flags(device_type).get("saturation") == "true"


def is_recording_graph(device_type: str) -> bool:
    """Whether a stream records a graph, when no kernel runs and a copy to the host fails."""
    capturing = getattr(getattr(torch, device_type, None), "is_current_stream_capturing", None)
    return capturing is not None and bool(capturing())


def obstacle(device_type: str) -> str:
    """Return why the host must neither wait for such a device now nor read from it, or nothing."""
    if device_type == "cpu":
        return ""
    if reason := _obstacle_to_copies(device_type):
        return reason
    mode = getattr(getattr(torch, device_type, None), "get_sync_debug_mode", None)
    if mode is not None and mode() == _SYNC_IS_AN_ERROR:
        return f'reading it waits, and torch.{device_type}\'s sync debug mode is "error"'
    return ""


def before_copies(device_type: str) -> None:
    """Call it before queueing copies that nobody waits for. Raises CannotWait."""
    graph_captures.watch(device_type)
    if reason := _obstacle_to_copies(device_type):
        raise CannotWait(reason)
    if device_type == "npu":
        _mention_lazy_fusion()


def _obstacle_to_copies(device_type: str) -> str:
    if is_recording_graph(device_type):
        return "the call was only recorded into a device graph"
    if graph_captures.under_way():
        return "another stream is recording a device graph, which a read would break"
    return npu_graphs.obstacle() if device_type == "npu" else ""


def wait_for(places: Iterable[torch.device]) -> None:
    """Let the work on this thread's streams finish. Call it before reading a tensor.

    A kernel's failure surfaces at a later wait, and perhaps at only one. What is raised here
    therefore belongs to the job, unlike a failure of the copies that follow. Other streams are
    left alone: a collective on one of them may be waiting for what the job does next.

    Raises CannotWait.
    """
    for place in places:
        if (kind := place.type) == "cpu":
            continue
        if reason := obstacle(kind):
            raise CannotWait(reason)
        if kind == "npu":
            _mention_lazy_fusion()
        if current_stream := getattr(getattr(torch, kind, None), "current_stream", None):
            job_errors.wait(current_stream(place).synchronize)


@cache
def _mention_lazy_fusion() -> None:
    if fuses_lazily():
        log.say_once(
            "lazy-fusion",
            "TORCH_NPU_LAZY_FUSION is on, and reading a tensor ends a fusion. Calls that are read "
            "run unfused, so the fused kernels are not checked, and the job's last bits may "
            "change. Unset it for results that are the same with and without the agent",
        )


def on_side_stream(device_type: str) -> bool:
    module = getattr(torch, device_type, None)
    default_stream = getattr(module, "default_stream", None)
    return module is not None and bool(
        default_stream and module.current_stream() != default_stream()
    )
