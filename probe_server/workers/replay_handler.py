"""The online check's work in a worker: it judges each call, replaying on the CPU or a GPU."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial

import torch

from probe_proto import codec, host
from probe_proto.call import Buffer, Call, Tensor, leaves
from probe_proto.errors import WireError
from probe_server.diagnosis import Destination
from probe_server.diagnosis.diagnose import judge_and_diagnose
from probe_server.diagnosis.reproducer import write_artifacts
from probe_server.replay.skip_reasons import OUT_OF_MEMORY, CpuFallback, failed, reason_of
from probe_server.verdict.outcome import Row, skipped
from probe_server.workers.join_handler import handle_join
from probe_server.workers.main import Replies
from probe_server.workers.protocol import JOIN, ReplaySettings, Reply, WorkerLost, from_json

# CUDA's libraries load their kernels into the host's memory when each is first used.
_GPU_HOST_BYTES = 2 << 30
# Other workers may share the GPU, and PyTorch gives back nothing by itself.
_MOST_IDLE_BYTES = 1 << 30


class ReplayHandler:
    """A `RequestHandler` whose requests are calls, with a `Destination` for options, or joins."""

    def __init__(self, text: str, on_progress: Callable[[], None]) -> None:
        settings = from_json(ReplaySettings, text)
        self.device, self._memory = settings.method.device, settings.memory
        host.reuse_freed_memory(settings.memory)
        try:  # Before the memory is limited, since a context maps several GiB.
            self._gpu = None if self.device == "cpu" else _Gpu(self.device)
        except Exception as error:
            raise WorkerLost(f"{self.device}: {str(error).strip()}".splitlines()[0][:200]) from None
        self.memory_limit = settings.memory + (_GPU_HOST_BYTES if self._gpu else 0)
        self._judge = partial(
            judge_and_diagnose,
            method=settings.method,
            on_progress=on_progress,
            diagnosed=Counter(),
            writer=write_artifacts if settings.writes_artifacts else None,
        )

    def handle(self, options: bytes, header: bytes, payload: Buffer) -> Replies:
        if options == JOIN:
            yield from handle_join(header.decode(), payload)
            return
        judge = partial(self._judge, destination=_destination(options))
        rows = _rows(header, payload, self._memory, judge)
        yield self._gpu.reply_after(rows[0].cpu_fallbacks) if self._gpu else Reply.DONE, rows


@lru_cache(maxsize=1024)
def _destination(options: bytes) -> Destination:
    return from_json(Destination, options)


class _Gpu:
    def __init__(self, name: str) -> None:
        self._device = torch.device(name)
        self._api = getattr(torch, self._device.type)
        self._api.set_device(self._device)  # Or it takes memory on the first GPU too.
        # With TF32, the float32 replay of `--three-way` would excuse errors in the tenth bit.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        self._exercise()

    def reply_after(self, fallbacks: list[CpuFallback]) -> Reply:
        """Test the GPU and free its cache after a replay, and return that call's reply."""
        fell_back = CpuFallback.NO_KERNEL in fallbacks or CpuFallback.DID_NOT_FIT in fallbacks
        try:
            self._api.synchronize(self._device)
            if fell_back:
                self._exercise()
        except torch.cuda.OutOfMemoryError:
            pass
        except RuntimeError:  # After a device-side assert, every later call would fail.
            return Reply.DEVICE_BROKE
        with suppress(AttributeError):  # Not every kind of device has a cache.
            if fell_back or self._api.memory_reserved(self._device) > _MOST_IDLE_BYTES:
                self._api.empty_cache()
        if CpuFallback.DID_NOT_FIT in fallbacks:
            return Reply.DID_NOT_FIT
        return Reply.NO_KERNEL if fallbacks else Reply.DONE

    def _exercise(self) -> None:
        square = torch.ones(2, 2, dtype=torch.float64, device=self._device)
        square.mm(square).cpu()


def _rows(
    header: bytes, payload: Buffer, memory: int, judge: Callable[[Call], list[Row]]
) -> list[Row]:
    too_large = failed(f"its replay needs more than the server's limit of {memory >> 20:,} MiB")
    try:
        call = codec.decode(header, payload)
        # A broadcast tensor is a few bytes on the wire, and its whole size in float64. A dense
        # one is within the limit of a call, and its blocks may fit.
        tensors = [v for v in leaves([call.inputs, call.result]) if isinstance(v, Tensor)]
        if any(math.prod(t.shape) > max(memory // 8, len(t.data)) for t in tensors):
            return skipped(too_large)
        rows = judge(call)
    except (WireError, MemoryError) as error:
        rows = skipped(reason_of(error))
    for row in rows:
        row.message = row.message.replace(OUT_OF_MEMORY, too_large)
    return rows
