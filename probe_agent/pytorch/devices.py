"""What the job's devices are, and how to wait for them."""

from collections.abc import Iterable

import torch

from probe_agent import waits

_SYNC_IS_AN_ERROR = 2


def has_accelerator() -> bool:
    """`device_count` is asked, because `is_available` starts CUDA, which breaks a later fork."""
    for name in ("cuda", "xpu", torch._C._get_privateuse1_backend_name()):
        count = getattr(getattr(torch, name, None), "device_count", None)
        if count is not None and count() > 0:
            return True
    return False


def is_recording_graph(device_type: str) -> bool:
    """While a stream records a graph no kernel runs, and a copy to the host is an error."""
    capturing = getattr(getattr(torch, device_type, None), "is_current_stream_capturing", None)
    return capturing is not None and bool(capturing())


def forbids_waiting(device_type: str) -> bool:
    """Whether the job has asked for an exception whenever the host waits for the device."""
    mode = getattr(getattr(torch, device_type, None), "get_sync_debug_mode", None)
    return mode is not None and bool(mode() == _SYNC_IS_AN_ERROR)


def wait_for(places: Iterable[torch.device]) -> None:
    """Let the work on this thread's streams finish. Call it before reading a tensor.

    A kernel's failure surfaces at a later wait, and perhaps at only one. What is raised here
    therefore belongs to the job, unlike a failure of the copies that follow. Other streams are
    left alone: a collective on one of them may be waiting for what the job does next.
    """
    for place in places:
        if (kind := place.type) == "cpu":
            continue
        if current_stream := getattr(getattr(torch, kind, None), "current_stream", None):
            waits.wait(current_stream(place).synchronize)


def on_side_stream(device_type: str) -> bool:
    module = getattr(torch, device_type, None)
    default_stream = getattr(module, "default_stream", None)
    return module is not None and bool(
        default_stream and module.current_stream() != default_stream()
    )
