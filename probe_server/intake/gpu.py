"""A worker's GPU."""

from contextlib import suppress

import torch

from probe_server.intake.orders import Mark
from probe_server.replay.failure import CpuFallback

# CUDA's libraries load their kernels into the host's memory when each is first used.
HOST_BYTES = 2 << 30
# Other workers may share the GPU, and PyTorch gives back nothing by itself.
_MOST_IDLE_BYTES = 1 << 30


class Gpu:
    """Make it before the process's memory is limited, since a context maps several GiB."""

    def __init__(self, name: str) -> None:
        self._device = torch.device(name)
        self._api = getattr(torch, self._device.type)
        self._api.set_device(self._device)  # Or it takes memory on the first GPU too.
        # With TF32, the float32 replay of `--three-way` would excuse errors in the tenth bit.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        self._exercise()

    def conclude(self, fallbacks: list[CpuFallback]) -> Mark:
        """Return the mark for the call that was just replayed."""
        failed = CpuFallback.NO_KERNEL in fallbacks or CpuFallback.DID_NOT_FIT in fallbacks
        try:
            self._api.synchronize(self._device)
            if failed:
                self._exercise()
        except torch.cuda.OutOfMemoryError:
            pass
        except RuntimeError:  # After a device-side assert, every later call would fail.
            return Mark.DEVICE_BROKE
        with suppress(AttributeError):  # Not every kind of device has a cache.
            if failed or self._api.memory_reserved(self._device) > _MOST_IDLE_BYTES:
                self._api.empty_cache()
        if CpuFallback.DID_NOT_FIT in fallbacks:
            return Mark.DID_NOT_FIT
        return Mark.NO_KERNEL if fallbacks else Mark.ROWS

    def _exercise(self) -> None:
        square = torch.ones(2, 2, dtype=torch.float64, device=self._device)
        square.mm(square).cpu()
