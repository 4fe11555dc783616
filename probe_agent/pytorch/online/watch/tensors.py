"""Reads the sizes of tensors into a trail: the host's at once, and a device's without a wait.

The caller hides this work from every mode.
"""

import atexit
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, ClassVar, NamedTuple

import torch

from probe_agent.online.ring import SidecarGone
from probe_agent.online.task import current_task
from probe_agent.online.watch.trail import Point, Trail
from probe_agent.pytorch import compat, devices, graph_captures
from probe_agent.pytorch.online.downloads import DEVICE_TYPES, Download, NoRoom, launch
from probe_proto.call import Buffer
from probe_proto.torch_precision import fuses_lazily

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_DTYPES = frozenset({torch.float64, torch.float32, torch.bfloat16, torch.float16})
_HOST_CHUNK = 1 << 18
# A device's time for a reduction, which the host cannot see. Its memory gives about 1 TB/s.
_DEVICE_SECONDS_PER_BYTE = 1e-12
_IN_GRAPH = "a device graph was being recorded"
_LAZY_FUSION = "TORCH_NPU_LAZY_FUSION is on, and reading a tensor would end a fusion"
_SATURATES = "a reading could set this chip's overflow flag, which the job's scaler reads"
_NO_PINNED_MEMORY = "there was no pinned memory for the readings"
_norm = torch.linalg.vector_norm


def readable(value: Any) -> torch.Tensor | None:
    """Return this rank's own elements, apart from autograd, if they are floating-point numbers."""
    if type(value) not in _PLAIN:
        if not isinstance(value, torch.Tensor):
            return None
        if compat.has_python_dispatch(value := compat.local_tensor(value)):
            return None
    if value.dtype not in _DTYPES or value.layout is not torch.strided or value.is_nested:
        return None
    # Sharding frees the memory of a tensor that it keeps.
    if not (value.numel() and compat.has_storage(value) and value.untyped_storage().nbytes()):
        return None
    tensor: torch.Tensor = value.detach() if value.requires_grad else value
    return tensor


class _Target(NamedTuple):
    """Where a scalar belongs: an entry, and its fields for the least and the largest value."""

    entry: int
    fields: tuple[int, ...]


_LEAST, _LARGEST, _BOTH = (2,), (3,), (2, 3)


class _Copy(NamedTuple):
    download: Download
    data: Buffer
    dtype: torch.dtype
    targets: list[_Target]


class TensorTrail(Trail):
    """A trail whose methods take what `readable` returns, and return whether they could read it."""

    _device_seconds: ClassVar[float] = 0.0

    def __init__(self, step: int, parts: int, is_for_training: bool = False) -> None:
        super().__init__(step, parts)
        self.is_for_training = is_for_training  # Or it ends with its pass.
        self._scalars: dict[Any, list[tuple[torch.Tensor, _Target]]] = {}  # By stream and dtype.
        self._copies: list[_Copy] = []
        self._repeats: list[tuple[int, int]] = []
        self._allowed: dict[torch.device, bool] = {}

    @classmethod
    def take_device_seconds(cls) -> float:
        """Return about how long the devices have been given work for, since the last time."""
        seconds = cls._device_seconds
        if seconds:
            cls._device_seconds = 0.0
        return seconds

    def add_extremes(self, point: Point, tensor: torch.Tensor) -> bool:
        if tensor.is_cpu:
            # `aminmax` would copy one that is not contiguous.
            pair = tensor.aminmax() if tensor.is_contiguous() else (tensor.amin(), tensor.amax())
            self.entries.append((point, tensor.dtype, pair[0].item(), pair[1].item()))
            return True
        if not self._may_read(tensor.device, may_overflow=True):  # A mask holds infinities.
            return False
        least, largest = launch(tensor.amin), launch(tensor.amax)
        self._add_later([point], [tensor], [(least, _LEAST), (largest, _LARGEST)])
        return True

    def add_scalar(self, point: Point, tensor: torch.Tensor) -> bool:
        if tensor.is_cpu:
            value = float(tensor.item())
            self.entries.append((point, tensor.dtype, value, value))
            return True
        if not self._may_read(tensor.device):
            return False
        self._add_later([point], [tensor], [(launch(tensor.reshape(()).clone), _BOTH)])
        return True

    def add_norms(self, points: Sequence[Point], tensors: Sequence[torch.Tensor]) -> None:
        """Those of one device and dtype keep their order."""
        groups = defaultdict(list)
        for point, tensor in zip(points, tensors, strict=True):
            groups[tensor.device, tensor.dtype].append((point, tensor))
        for (place, dtype), pairs in groups.items():
            points, tensors = zip(*pairs, strict=True)
            if place.type == "cpu":
                norms = zip(points, _host_norms(tensors), strict=True)
                self.entries += [(point, dtype, norm, norm) for point, norm in norms]
            elif self._may_read(place, may_overflow=dtype is not torch.float16):
                with compat.DisableAutocast():
                    scalars = launch(partial(_device_norms, tensors))
                self._add_later(points, tensors, [(scalar, _BOTH) for scalar in scalars])

    def repeat(self, index: int, point: Point) -> int:
        """Give an entry's values to another point too, and return the new entry's index."""
        self.entries.append((point, *self.entries[index][1:]))
        self._repeats.append((new := len(self.entries) - 1, index))
        return new

    def close(self) -> None:
        """Queue one copy for the scalars of each stream and dtype, on that stream."""
        while self._scalars:
            (stream, place, dtype), pairs = self._scalars.popitem()
            module, download = getattr(torch, place.type), Download(lambda: None)
            try:
                devices.before_copies(place.type)
                with compat.hidden(), compat.DisableAutocast(), module.stream(stream):
                    devices.before_copies(place.type)
                    stacked = launch(partial(torch.stack, [scalar for scalar, _ in pairs]))
                    data = download.start(stacked)
                    download.mark()
            except (devices.CannotWait, NoRoom) as reason:
                self.obstacle, self.entries, self._scalars = (
                    str(reason) or _NO_PINNED_MEMORY,
                    [],
                    {},
                )
                return
            _settle_at_exit()
            self._copies.append(_Copy(download, data, dtype, [target for _, target in pairs]))

    def has_arrived(self) -> bool:
        entries: list[Any] = self.entries
        while self._copies:
            if not self._copies[-1].download.has_arrived():
                return False
            copy = self._copies.pop()
            with compat.hidden():
                values = torch.frombuffer(bytearray(copy.data), dtype=copy.dtype).tolist()
            copy.download.release()
            for value, (index, fields) in zip(values, copy.targets, strict=True) if entries else ():
                entry = list(entries[index])
                for field in fields:
                    entry[field] = float(value)
                entries[index] = tuple(entry)
        while self._repeats and entries:
            new, index = self._repeats.pop()
            entries[new] = (entries[new][0], *entries[index][1:])
        return True

    def _may_read(self, place: torch.device, may_overflow: bool = False) -> bool:
        if graph_captures.under_way():
            self.obstacle = _IN_GRAPH
            return False
        if (allowed := self._allowed.get(place)) is None:
            self.obstacle = (reason := obstacle_on(place.type)) or self.obstacle
            allowed = self._allowed[place] = not reason
        if allowed and may_overflow and devices.saturates(place.type):
            self.obstacle = _SATURATES
            return False
        return allowed

    def _add_later(
        self,
        points: Sequence[Point],
        tensors: Sequence[torch.Tensor],
        scalars: Sequence[tuple[torch.Tensor, tuple[int, ...]]],
    ) -> None:
        """Add entries whose values are `scalars`: one for each, or two for a single one."""
        place, dtype = tensors[0].device, tensors[0].dtype
        stream = getattr(torch, place.type).current_stream(place)
        pairs = self._scalars.setdefault((stream, place, scalars[0][0].dtype), [])
        added = [(point, dtype, 0.0, 0.0) for point in points]
        self.entries += added
        first = len(self.entries) - len(added)
        while self.entries[first] is not added[0]:  # Another device's backward has added some.
            first -= 1
        for number, (scalar, fields) in enumerate(scalars):
            pairs.append((scalar, _Target(first + (at := number % len(added)), fields)))
            TensorTrail._device_seconds += tensors[at].nbytes * _DEVICE_SECONDS_PER_BYTE


def _host_norms(tensors: Sequence[torch.Tensor]) -> list[float]:
    """Return norms that are infinite only if an element is."""
    if tensors[0].dtype is torch.float16:
        norms = [_norm_of_float16(tensor) for tensor in tensors]
    else:
        norms = [norm.item() for norm in compat.foreach_norm(tensors)]
    return [
        max(-tensor.amin().item(), tensor.amax().item()) if norm == math.inf else norm
        for tensor, norm in zip(tensors, norms, strict=True)
    ]


def _norm_of_float16(tensor: torch.Tensor) -> float:
    """A scaled gradient's norm overflows it. Widening copies, so that is done in pieces."""
    pieces = (
        tensor.view(-1).tensor_split(tensor.numel() // _HOST_CHUNK + 1)
        if tensor.is_contiguous()
        else [tensor]
    )
    return math.sqrt(sum(_norm(each, dtype=torch.float32).item() ** 2 for each in pieces))


def _device_norms(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    if tensors[0].dtype is torch.float16:
        return [_norm(tensor, dtype=torch.float32) for tensor in tensors]
    if len(tensors) == 1 or not compat.has_foreach_norm(tensors[0].device.type):
        return [_norm(tensor) for tensor in tensors]
    norms: Sequence[torch.Tensor] = compat.foreach_norm(tensors)
    return norms


def obstacle_on(device_type: str) -> str:
    """Return why no kernel of ours may read a tensor on such a device now, if there is a reason."""
    if device_type not in DEVICE_TYPES:
        return f"tensors on a device of the type {device_type} cannot be read without a wait"
    if device_type == "npu" and fuses_lazily():
        return _LAZY_FUSION
    try:
        devices.before_copies(device_type)
    except devices.CannotWait as reason:
        return str(reason)
    return ""


@cache
def _settle_at_exit() -> None:
    """The last to register runs first, and torch_npu's own handler shuts the runtime down."""

    def settle() -> None:
        if (task := current_task()) is not None:
            with suppress(SidecarGone):  # The task will find that too.
                task.settle_watch()

    atexit.register(settle)
