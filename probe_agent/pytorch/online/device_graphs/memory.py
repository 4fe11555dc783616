"""The memory that a device graph reads and writes. Nothing here keeps any of it allocated.

This file has all that the check of replays uses of PyTorch's and torch_npu's private names.
"""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, cast

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from probe_agent.pytorch import compat
from probe_proto.torch_values import PLAIN_TYPES, gapless, has_plain_memory

# So many of the latest allocations are looked at after each launch.
_RECENT = 32


class Origin(Enum):
    """Where a buffer comes from."""

    MADE = auto()  # It was allocated during the capture, so it holds nothing before a replay.
    OWNED = auto()  # It is an ordinary tensor's, which the job must keep.
    LENT = auto()  # An earlier graph's pool or another tensor keeps it.


@dataclass(eq=False)
class Buffer:
    """One allocation. A later one at the same address is another buffer."""

    address: int
    storage: StorageWeakRef
    owns: bool  # False for a storage that only points to the memory of another.
    origin: Origin
    # Whether it is known that no other allocation takes its place before the graph ends. Kernels
    # allocate scratch memory where no hook sees it, so one that was freed earlier tells nothing.
    lasts: bool = True
    views: dict[tuple[Any, ...], "View"] = field(default_factory=dict, repr=False)

    @property
    def is_allocated(self) -> bool:
        storage = compat.storage_behind(self.storage)
        return storage is not None and storage.data_ptr() == self.address

    @property
    def was_freed(self) -> bool:
        return self.origin is Origin.OWNED and not self.is_allocated


@dataclass(eq=False)
class View:
    """A tensor's place in a buffer. A buffer has one object for each."""

    buffer: Buffer
    alias: torch.Tensor  # It has that place, and no claim to it.
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @cached_property
    def span(self) -> range:
        """The bytes from its first to its last."""
        steps = sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        size = self.dtype.itemsize
        return range(self.offset * size, (self.offset + steps + 1) * size)

    @property
    def is_dense(self) -> bool:
        return gapless(self.shape, self.strides) > 0

    def meets(self, other: "View") -> bool:
        """Whether two views of one buffer may have an element in common."""
        return self.span.start < other.span.stop and other.span.start < self.span.stop

    def covers(self, other: "View") -> bool:
        inside = self.span.start <= other.span.start and other.span.stop <= self.span.stop
        return self is other or (inside and self.is_dense)


class Memory:
    """The buffers of one graph, as its capture and its updates name them."""

    def __init__(self, device_type: str, earlier: dict[int, StorageWeakRef]) -> None:
        """`earlier` has the storages that other captures have made, and gets this one's."""
        self.device_type = device_type
        self._earlier = earlier
        self._buffers: list[Buffer] = []
        self._latest: dict[int, Buffer] = {}  # By address.
        self._recent: list[Buffer] = []
        self._pool: list[range] | None = None  # Known once the capture has ended.

    def view_of(self, tensor: torch.Tensor, among: Iterable[Buffer] = ()) -> View:
        """An alias of memory that has had several buffers is taken for the one `among` these."""
        buffer = self._buffer_of(tensor.untyped_storage(), among)
        key = tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        if key not in buffer.views:
            buffer.views[key] = View(buffer, alias_of(tensor), *key)
        return buffer.views[key]

    def note_launch(self, results: Iterable[torch.Tensor]) -> None:
        """Note a call that has just returned, and its results in memory that no argument had."""
        if self._pool is not None:
            return
        self._recent = [buffer for buffer in self._recent[-_RECENT:] if buffer.is_allocated]
        for storage in (tensor.untyped_storage() for tensor in results):
            known = self._latest.get(storage.data_ptr())
            if known is None or known.storage.cdata != storage._cdata:
                self._recent.append(self._add(storage, Origin.MADE))

    def end_capture(self, graph: Any) -> None:
        """Raises RuntimeError under an allocator that does not tell of its pools."""
        pool, segments = tuple(graph.pool()), getattr(torch, self.device_type).memory_snapshot()
        self._pool = [
            range(segment["address"], segment["address"] + segment["total_size"])
            for segment in segments
            if tuple(segment.get("segment_pool_id", ())) == pool
        ]
        for key in [key for key, storage in self._earlier.items() if storage.expired()]:
            del self._earlier[key]
        for buffer in self._buffers:
            self._place(buffer)
            if buffer.origin is Origin.MADE:
                self._earlier[buffer.storage.cdata] = buffer.storage
        self._buffers, self._recent = [], []

    def _place(self, buffer: Buffer) -> None:
        """Tell from the graph's pool where a buffer comes from, and whether it lasts."""
        if any(buffer.address in segment for segment in self._pool or ()):
            if buffer.origin is Origin.OWNED or not buffer.owns:
                buffer.origin = Origin.MADE  # Even if no hook saw that.
            buffer.lasts = buffer.owns and (buffer.is_allocated or buffer in self._recent)
        elif buffer.origin is Origin.MADE:  # On a stream that was not capturing.
            buffer.origin = Origin.OWNED if buffer.owns else Origin.LENT

    def _buffer_of(self, storage: torch.UntypedStorage, among: Iterable[Buffer]) -> Buffer:
        address, owns = storage.data_ptr(), _owns(storage)
        known = self._latest.get(address)
        if not owns:
            known = next((buffer for buffer in among if buffer.address == address), known)
        if known and (known.storage.cdata == storage._cdata or not (owns and known.owns)):
            return known
        is_ordinary = owns and storage._cdata not in self._earlier
        return self._add(storage, Origin.OWNED if is_ordinary else Origin.LENT)

    def _add(self, storage: torch.UntypedStorage, origin: Origin) -> Buffer:
        weak = StorageWeakRef(storage)
        buffer = Buffer(storage.data_ptr(), weak, _owns(storage), origin)
        self._latest[buffer.address] = buffer
        if self._pool is None:
            self._buffers.append(buffer)
        else:
            self._place(buffer)
        return buffer


def alias_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor in the same place, which lets the memory be freed. No kernel runs."""
    own, place = tensor.untyped_storage(), (tensor.shape, tensor.stride(), tensor.storage_offset())
    memory = own.data_ptr(), tensor.device, own.nbytes()
    with compat.hidden():
        if tensor.device.type != "npu":
            lent = compat.borrowed_storage(*memory)
            empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            return empty.set_(lent, place[2], *place[:2])
        native: Any = sys.modules["torch_npu"]._C
        if not has_plain_memory(tensor):  # This keeps the format, but may pass for swapped memory.
            return cast(torch.Tensor, native._weak_ref_tensor(tensor))
        size = own.nbytes() // tensor.dtype.itemsize
        layout = {"dtype": tensor.dtype, "size": [size], "stride": [1], "storage_offset": 0}
        lent = native._construct_storage_from_data_pointer(*memory)
        whole = native._construct_NPU_Tensor_From_Storage_And_Metadata(layout, lent)
        return cast(torch.Tensor, whole.as_strided(*place))


def address_of(value: Any) -> int:
    """Return where a tensor's storage begins, and 0 for anything that no kernel gets as it is."""
    if type(value) not in PLAIN_TYPES and (
        not issubclass(type(value), torch.Tensor) or compat.has_python_dispatch(value)
    ):
        return 0
    return value.untyped_storage().data_ptr() if compat.has_storage(value) else 0


def tables_of(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """Return a module's own parameters, its buffers, and its other attributes."""
    return module._parameters, module._buffers, vars(module)


def _owns(storage: torch.UntypedStorage) -> bool:
    """Whether its memory is freed with it."""
    if storage.device.type == "npu":
        return bool(sys.modules["torch_npu"]._C._has_Standard_Deleter(storage._cdata))
    ask = getattr(storage, "resizable", None)  # Only one with an allocator is. Not all tell.
    return ask is None or bool(ask())
