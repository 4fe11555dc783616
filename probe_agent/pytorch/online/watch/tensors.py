"""Reads the sizes of tensors into a trail: the host's at once, and a device's without a wait.

The caller hides this work from every mode.
"""

import atexit
import math
from functools import cache
from typing import Any

import torch

from probe_agent.online.task import current_task
from probe_agent.online.watch.trail import Point, Trail
from probe_agent.pytorch import compat, devices, graph_captures
from probe_agent.pytorch.online.downloads import DEVICE_TYPES, Download, _launch, _NoRoom
from probe_proto.torch_precision import fuses_lazily

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_DTYPES = frozenset({torch.float64, torch.float32, torch.bfloat16, torch.float16})
_HOST_CHUNK = 1 << 18
# A device's time for a reduction, which the host cannot see. Its memory gives about 1 TB/s.
_DEVICE_SECONDS_PER_BYTE = 1e-12
_EXIT_SECONDS = 3.0
_IN_GRAPH = "a device graph was being recorded"
_LAZY_FUSION = "TORCH_NPU_LAZY_FUSION is on, and reading a tensor would end a fusion"
_NO_PINNED_MEMORY = "there was no pinned memory for the readings"
_norm = torch.linalg.vector_norm


def readable(value: Any) -> torch.Tensor | None:
    """Return this rank's own elements, apart from autograd, if they are floating-point numbers."""
    if type(value) not in _PLAIN:
        if not isinstance(value, torch.Tensor):
            return None
        value = compat.local_tensor(value)
        if compat.has_python_dispatch(value):
            return None
    if value.dtype not in _DTYPES or value.layout is not torch.strided or value.is_nested:
        return None
    # Sharding frees the memory of a tensor that it keeps.
    if not (value.numel() and compat.has_storage(value) and value.untyped_storage().nbytes()):
        return None
    tensor: torch.Tensor = value.detach()
    return tensor


class TensorTrail(Trail):
    """A trail whose methods take what `readable` returns."""

    def __init__(self, step: int, parts: int) -> None:
        super().__init__(step, parts)
        self.device_seconds = 0.0  # The caller takes them.
        # By stream and dtype: each scalar, and its entry with the place in it.
        self._scalars: dict[Any, list[tuple[torch.Tensor, int, slice]]] = {}
        self._copies: list[tuple[Download, Any, list[tuple[int, slice]]]] = []
        self._repeats: list[tuple[int, int]] = []
        self._allowed: dict[torch.device, bool] = {}

    def add_extremes(self, point: Point, tensor: torch.Tensor) -> bool:
        """Return whether it could be read."""
        if tensor.is_cpu:
            # `aminmax` would copy one that is not contiguous.
            pair = tensor.aminmax() if tensor.is_contiguous() else (tensor.amin(), tensor.amax())
            self.entries.append((point, tensor.dtype, pair[0].item(), pair[1].item()))
            return True
        return self._add_later(point, tensor, lambda: (tensor.amin(), tensor.amax()))

    def add_norm(self, point: Point, tensor: torch.Tensor) -> None:
        if tensor.is_cpu:
            norm = host_norm(tensor)
            self.entries.append((point, tensor.dtype, norm, norm))
        else:
            wide = torch.float32 if tensor.dtype is torch.float16 else None
            self._add_later(point, tensor, lambda: (_norm(tensor, dtype=wide),))

    def add_scalar(self, point: Point, tensor: torch.Tensor) -> bool:
        """Return whether it could be read."""
        if tensor.is_cpu:
            value = tensor.item()
            self.entries.append((point, tensor.dtype, value, value))
            return True
        return self._add_later(point, tensor, lambda: (tensor.reshape(()).clone(),))

    def repeat(self, index: int, point: Point) -> int:
        """Give an entry's values to another point too, and return the new entry's index."""
        self.entries.append((point, *self.entries[index][1:]))
        self._repeats.append((new := len(self.entries) - 1, index))
        return new

    def close(self) -> None:
        """Queue one copy for the scalars of each stream and dtype, on that stream."""
        groups, self._scalars = self._scalars, {}
        for (stream, place, _), scalars in groups.items():
            module, download = getattr(torch, place.type), Download(lambda: None)
            try:
                with compat.hidden(), compat.DisableAutocast(), module.stream(stream):
                    devices.before_copies(place.type)
                    stacked = _stacked([scalar for scalar, _, _ in scalars])
                    data = download._start(stacked)
                    download.mark()
            except (devices.CannotWait, _NoRoom) as reason:
                self.obstacle, self.entries = str(reason) or _NO_PINNED_MEMORY, []
                return
            _settle_at_exit()
            self._copies.append((download, (data, stacked.dtype), [each[1:] for each in scalars]))

    def has_arrived(self) -> bool:
        while self._copies:
            download, (data, dtype), places = self._copies[-1]
            if not download.has_arrived():
                return False
            self._copies.pop()
            with compat.hidden():
                values = torch.frombuffer(bytearray(data), dtype=dtype).tolist()
            download.release()
            for value, (index, place) in zip(values, places, strict=True) if self.entries else ():
                entry: Any = list(self.entries[index])
                entry[place] = [value] * len(entry[place])
                self.entries[index] = tuple(entry)
        while self._repeats and self.entries:
            new, index = self._repeats.pop()
            self.entries[new] = (self.entries[new][0], *self.entries[index][1:])
        return True

    def _add_later(self, point: Point, tensor: torch.Tensor, reduce: Any) -> bool:
        place = tensor.device
        if graph_captures.under_way():
            self.obstacle = _IN_GRAPH
            return False
        if (allowed := self._allowed.get(place)) is None:
            self.obstacle = (reason := _obstacle(place.type)) or self.obstacle
            allowed = self._allowed[place] = not reason
        if not allowed:
            return False
        results: list[torch.Tensor] = []
        with compat.DisableAutocast():
            _launch(lambda: results.extend(reduce()))
        stream = getattr(torch, place.type).current_stream(place)
        scalars = self._scalars.setdefault((stream, place, results[0].dtype), [])
        self.entries.append(entry := (point, tensor.dtype, 0.0, 0.0))
        index = len(self.entries) - 1
        while self.entries[index] is not entry:  # Another device's backward has added one.
            index -= 1
        scalars.append((results[0], index, slice(2, 5 - len(results))))
        if len(results) == 2:
            scalars.append((results[1], index, slice(3, 4)))
        self.device_seconds += len(results) * tensor.nbytes * _DEVICE_SECONDS_PER_BYTE
        return True


def host_norm(tensor: torch.Tensor) -> float:
    """Return a norm that is infinite only if an element is, and copy little on the way."""
    norm: float
    if tensor.dtype is torch.float32 and tensor.is_contiguous():
        flat = tensor.view(-1)
        norm = math.sqrt(flat.dot(flat).item())
    elif tensor.dtype is torch.float16 and tensor.is_contiguous():
        chunks = tensor.view(-1).split_with_sizes(_chunk_sizes(tensor.numel()))
        norm = math.sqrt(sum(_norm(each, dtype=torch.float32).item() ** 2 for each in chunks))
    else:
        norm = _norm(tensor).item()
    return max(-tensor.amin().item(), tensor.amax().item()) if norm == math.inf else norm


def _chunk_sizes(size: int) -> list[int]:
    return [_HOST_CHUNK] * (size // _HOST_CHUNK) + [size % _HOST_CHUNK]


def _stacked(scalars: list[torch.Tensor]) -> torch.Tensor:
    results: list[torch.Tensor] = []
    _launch(lambda: results.append(torch.stack(scalars)))
    return results[0]


def _obstacle(device_type: str) -> str:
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
            task.settle_watch(_EXIT_SECONDS)

    atexit.register(settle)
