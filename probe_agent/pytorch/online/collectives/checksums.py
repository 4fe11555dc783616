"""Checksums of tensors by logical position, on the host or on a device, and never with a wait.

A checksum is a sum of words under odd weights, modulo 2**64. It is the same on any device, and
depends on nothing but the bytes of the elements in row-major order.
"""

from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from probe_agent.online.gaps import ReadFailed, Unreadable
from probe_agent.pytorch import compat, devices
from probe_agent.pytorch.online.downloads import DEVICE_TYPES, Download, NoRoom, launch
from probe_proto.collectives import MASK, scramble
from probe_proto.torch_values import SWAPPED, has_plain_memory, is_swapped, memory_at

WIDTH = 4096  # Of the rows that are summed under the weights.
# What one kernel takes. The host's stays in its cache, and a device's saves launches.
_HOST_ELEMENTS, _DEVICE_ELEMENTS = 1 << 16, 1 << 22
_WORDS = ((4, torch.int32), (2, torch.int16), (1, torch.uint8))
# A device's time to widen, weigh and sum, which the host cannot see. Its memory gives 1 TB/s.
_DEVICE_SECONDS_PER_ELEMENT = 4e-11

# It gives a result on the host, once the reader's download has arrived.
Later = Callable[[], torch.Tensor]


@contextmanager
def own_arithmetic() -> Iterator[None]:
    """Hide the block from every mode, from autograd and from autocast."""
    with compat.hidden(), compat.DisableAutocast(), torch.no_grad():
        yield


class Reader:
    """Makes small results of one device's tensors, in stream order.

    Call its methods inside `reading`, and what they return inside `own_arithmetic`.
    """

    def __init__(self, place: torch.device, download: Download | None) -> None:
        """Only a device needs a `download`."""
        self.place = place
        self.download = download
        self._elements = 0

    @property
    def device_seconds(self) -> float:
        if self.download is None:
            return 0.0
        return self.download.device_seconds + self._elements * _DEVICE_SECONDS_PER_ELEMENT

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Raises Unreadable."""
        if self.place.type not in ("cpu", *DEVICE_TYPES):
            raise Unreadable(f"tensors on a device of the type {self.place.type} cannot be read")
        try:
            with own_arithmetic():
                if self.download is None:
                    yield
                    return
                devices.before_copies(self.place.type)
                try:
                    yield
                finally:
                    self.download.mark()
        except devices.CannotWait as reason:
            raise Unreadable(str(reason)) from None
        except NoRoom:
            raise Unreadable("there was no pinned memory for its checksums") from None
        except (MemoryError, RuntimeError) as error:
            raise ReadFailed(error) from None

    def fetch(self, task: Callable[[], torch.Tensor], kernels: int = 1) -> Later:
        """Run `task`, which makes a new, contiguous tensor that has elements."""
        if self.download is None:
            result = task()
            return lambda: result
        made = self.download.compute(task, kernels)
        data, dtype, shape = self.download.start(made), made.dtype, made.shape
        return lambda: torch.frombuffer(bytearray(data), dtype=dtype).view(shape)

    def flat(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return its elements in logical order, with a stride of 1."""
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise Unreadable("sparse, nested, quantized and mkldnn tensors cannot be read")
        if tensor.device != self.place:
            raise Unreadable("its tensors are on several devices")
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise Unreadable("the job freed its buffer before that could be read")
        if is_swapped(tensor):
            raise Unreadable(SWAPPED)
        if not has_plain_memory(tensor):
            raise Unreadable("it has a tensor in a private format of the device")
        dense = launch(lambda: tensor.detach().resolve_conj().resolve_neg().contiguous())
        return dense.as_strided([dense.numel()], [1])

    def by_rows(
        self, matrix: torch.Tensor, width: int, reduce: Callable[[torch.Tensor], torch.Tensor]
    ) -> Later:
        """Cut each line of a matrix into rows of `width`, and `reduce` the last dimension."""
        self._elements += matrix.numel()
        most = _HOST_ELEMENTS if self.download is None else _DEVICE_ELEMENTS
        kernels = 3 * (matrix.numel() // most + 1)
        return self.fetch(partial(_by_rows, matrix, width, reduce, most), kernels)

    def checksums(self, tensor: torch.Tensor, pieces: int = 1) -> Callable[[], list[int]]:
        """Begin the checksum of each of a tensor's equal `pieces`."""
        flat = self.flat(tensor)
        if not (size := flat.numel() * flat.element_size() // pieces):
            return lambda: [scramble(0)] * pieces
        word_size, word = next(each for each in _WORDS if size % each[0] == 0)
        if flat.storage_offset() * flat.element_size() % word_size:
            flat = launch(flat.clone)
        words = flat.view(word).view(pieces, -1)
        return partial(_finish, self.by_rows(words, WIDTH, weighted_sums), size)


def weighted_sums(rows: torch.Tensor) -> torch.Tensor:
    """Sum rows of at most `WIDTH`: integers under odd weights, and other numbers under signs."""
    place = rows.device
    stream = None if rows.is_cpu else getattr(torch, place.type).current_stream(place)
    dtype = rows.dtype if rows.is_floating_point() else torch.int64
    return (rows.to(dtype) * _weights(dtype, place, stream)[: rows.shape[-1]]).sum(-1)


def as_bytes(host: torch.Tensor) -> bytes:
    dense = host.contiguous()
    return bytes(memory_at(dense.data_ptr(), dense.numel() * dense.element_size()))


def _by_rows(
    matrix: torch.Tensor, width: int, reduce: Callable[[torch.Tensor], torch.Tensor], most: int
) -> torch.Tensor:
    lines, length = matrix.shape
    whole, step = length - length % width, max(most // lines // width, 1) * width
    results = [
        reduce(matrix[:, start : min(start + step, whole)].unflatten(1, (-1, width)))
        for start in range(0, whole, step)
    ]
    if whole < length:
        results.append(reduce(matrix[:, None, whole:]))
    return torch.cat(results, 1) if results[1:] else results[0]


def _finish(row_sums: Later, size: int) -> list[int]:
    sums = row_sums()
    while sums.shape[1] > 1:
        sums = _by_rows(sums.view(torch.int32), WIDTH, weighted_sums, _HOST_ELEMENTS)
    return [total + scramble(size) & MASK for (total,) in sums.tolist()]


@cache
def _weights(dtype: torch.dtype, place: torch.device, stream: Any) -> torch.Tensor:
    """Each stream has a copy of its own, since nothing orders it after another's upload."""
    if stream is not None:
        return _pinned_weights(dtype).to(place, non_blocking=True)
    odd = array("Q", [scramble(at) | 1 for at in range(WIDTH)])
    weights = torch.frombuffer(odd, dtype=torch.int64)
    return weights.sign().to(dtype) if dtype.is_floating_point else weights


@cache
def _pinned_weights(dtype: torch.dtype) -> torch.Tensor:
    pinned = torch.empty(WIDTH, dtype=dtype, device="cpu", pin_memory=True)
    return pinned.copy_(_weights(dtype, compat.Device("cpu"), None))
