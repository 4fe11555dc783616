"""PyTorch's tensors and constants as dump.json's elements, and as `.pt` files."""

import ctypes
import io
import math
import struct
import weakref
import zlib
from functools import cache, lru_cache, partial
from typing import Any, ClassVar

import torch

from probe_agent.dump.adapter import Retained, Role
from probe_agent.dump.dumper import Dumper
from probe_agent.dump.elements import NO_STATISTICS, Element
from probe_agent.pytorch import compat, devices
from probe_agent.pytorch.dump import statistics
from probe_agent.runtime.job_errors import pass_on_if_the_jobs
from probe_proto.call import READ_FAILED
from probe_proto.torch_values import PLAIN_TYPES, is_swapped, to_symbol

_MAGIC = 0x1950A86A20F9469CFC6C
_VERSION = 1001
_STORAGE_KEY = "0"
_FINGERPRINT = ("Max", "Min", "Mean", "Norm", "nonzero", "nan", "posinf", "neginf")
_LAZY = (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)
_text = cache(str)


class TorchTensors:
    """Implements `dump.adapter.Tensors`. Use it unseen by any mode."""

    tensor_type: ClassVar[type] = torch.Tensor

    def __init__(self, dumper: Dumper) -> None:
        self._dumper = dumper
        self._checksums = dumper.settings.checksums

    def describe_constant(self, value: object) -> Element | None:
        if isinstance(value, bool | int | float | str):
            return None
        if isinstance(value, torch.Size):
            plain = all(isinstance(size, int) for size in value)
            return {"type": "torch.Size", "value": list(value)} if plain else None
        if type(value).__name__ == "ProcessGroup":
            return _describe_group(value)
        if type(value).__name__ in ("ReduceOp", "RedOpType"):
            name = str(getattr(value, "op", value)).rpartition(".")[2]
            return {"type": "torch.distributed.ReduceOp", "value": f"RedOpType.{name}"}
        if (symbol := to_symbol(value)) is None:
            return None
        if symbol.kind == "memory_format":
            return {"type": "torch.memory_format", "format": symbol.name}
        if symbol.kind in ("dtype", "layout", "device"):
            return {"type": f"torch.{symbol.kind}", "value": str(value)}
        return None

    def describe(self, tensor: torch.Tensor, file: str = "", unread: str = "") -> Element:
        element = None if unread else _describe_in_place(tensor)
        if element and not (file or self._checksums):
            return element
        measured, element = bool(element), element or _outline(tensor, unread)
        if "unread" in element:
            return element
        tensor = _local_part(tensor)
        try:
            devices.wait_for([tensor.device])
            with compat.DisableAutocast():
                self._read(tensor.detach(), element, file, measured)
        except (MemoryError, RuntimeError) as error:
            pass_on_if_the_jobs(error)
            element["unread"] = f"{READ_FAILED}{error!r}"[:200]
        return element

    def retain(self, tensor: torch.Tensor, file: str, role: Role) -> Retained:
        """Hold forward's tensors weakly, so that the job needs no more of the device's memory.

        Those that backward needs are still there when it overflows, since autograd holds them.
        """
        element = self.describe(tensor)
        if "unread" in element:
            return Retained(element)
        if not tensor.is_cpu and devices.saturates(tensor.device.type):
            self._dumper.say_once(
                "saturation",
                "this NPU saturates instead of making infinities, so overflow_check cannot see "
                "an overflow; set INF_NAN_MODE_ENABLE=1 if the chip has that mode",
            )
        save = partial(self._save_if_unchanged, element, file)
        if role is Role.OPERAND:
            reference = weakref.ref(tensor)
            return Retained(element, lambda: save(reference()))
        if role is Role.GRADIENT:
            return Retained(element, partial(save, tensor.detach()))
        values = _local_part(tensor).detach()
        copy = values.clone() if values.is_cpu else statistics.on_host(values)
        return Retained(element, partial(save, copy), until_backward=False)

    def _save_if_unchanged(
        self, before: Element, file: str, tensor: torch.Tensor | None
    ) -> str | None:
        if tensor is None:
            return None
        if str(tensor.device) == before["device"]:  # On any other, it is our own copy.
            now = self.describe(tensor)
            if any(repr(now.get(key)) != repr(before.get(key)) for key in _FINGERPRINT):
                return None
        return self.describe(tensor, file).get("data_name")

    def _read(self, tensor: torch.Tensor, element: Element, file: str, measured: bool) -> None:
        if file or self._checksums:
            tensor = statistics.on_host(tensor)
        if not measured:
            element.update(statistics.measure(tensor))
        if self._checksums:
            element["md5"] = f"{zlib.crc32(_memory_of(tensor)):08x}"
        if file:
            element["data_name"] = self._dumper.save(file, ".pt", *_file_contents(tensor))


def _describe_in_place(tensor: torch.Tensor) -> Element | None:
    """Describe an ordinary tensor on the host, with as few questions to it as will do."""
    if type(tensor) not in PLAIN_TYPES or not tensor.is_cpu or tensor.layout is not torch.strided:
        return None
    try:
        shape, strides = tuple(tensor.shape), tensor.stride()
        figures = statistics.measure_in_place(tensor, shape, strides)
    except RuntimeError as error:  # It is nested, or has no memory of its own.
        pass_on_if_the_jobs(error)
        return None
    return figures and {
        "type": "torch.Tensor", "dtype": _text(tensor.dtype), "shape": list(shape), **figures,
        "requires_grad": tensor.requires_grad, "device": "cpu", "strides": strides,
    }  # fmt: skip


def _outline(tensor: torch.Tensor, unread: str) -> Element:
    requires_grad, tensor = tensor.requires_grad, _local_part(tensor)
    element: Element = {
        "type": "torch.Tensor",
        "dtype": _text(tensor.dtype),
        "shape": [] if tensor.is_nested or _is_lazy(tensor) else list(tensor.shape),
        **NO_STATISTICS,
        "requires_grad": requires_grad,
        "device": "cpu" if tensor.is_cpu else str(tensor.device),
    }
    if reason := _why_unreadable(tensor):
        known = [size if isinstance(size, int) else -1 for size in element["shape"]]
        return {**element, "shape": known, "unread": reason}
    element["strides"] = tensor.stride()
    return {**element, "unread": unread} if unread else element


def _is_lazy(tensor: torch.Tensor) -> bool:
    return issubclass(type(tensor), _LAZY)


def _local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a DTensor. Reading the whole would take a collective."""
    return tensor if type(tensor) in PLAIN_TYPES else getattr(tensor, "_local_tensor", tensor)


def _why_unreadable(tensor: torch.Tensor) -> str:
    cls: Any = type(tensor)
    if cls not in PLAIN_TYPES:
        if compat.dispatch_keys(tensor).has(compat.DispatchKey.Python):
            return str(cls.__name__)
        if _is_lazy(tensor):
            return "uninitialized"
    if tensor.is_meta:
        return "meta"
    if tensor.is_nested or tensor.is_quantized:
        return "nested" if tensor.is_nested else "quantized"
    if tensor.layout != torch.strided:
        return "mkldnn" if tensor.is_mkldnn else "sparse"
    try:
        if tensor.numel() and not tensor.untyped_storage().nbytes():  # FSDP frees weights so.
            return "freed"
    except (NotImplementedError, RuntimeError):
        return "no memory of its own"
    if tensor.is_cpu:
        return ""
    return "swapped" if is_swapped(tensor) else devices.obstacle(tensor.device.type)


def _describe_group(group: Any) -> Element | None:
    try:
        ranks = torch.distributed.get_process_group_ranks(group)
    except (KeyError, RuntimeError, ValueError):  # It is not one of the registered groups.
        return None
    name = f"{zlib.crc32(str(ranks).encode()):08x}"
    return {"type": "torch.ProcessGroup", "group_ranks": ranks, "group_id": name}


def _memory_of(tensor: torch.Tensor) -> memoryview:
    """Return the bytes of a tensor from `statistics.on_host`, which must outlive them."""
    size = tensor.numel() * tensor.element_size()
    return memoryview((ctypes.c_char * size).from_address(tensor.data_ptr()) if size else b"")


def _file_contents(tensor: torch.Tensor) -> tuple[bytes | memoryview, ...]:
    """Return the contents of a `.pt` file in the legacy format, on the terms of `_memory_of`.

    The zip format costs a checksum that torch.load never looks at. The header is written here,
    since torch_npu patches torch.save: asked for the legacy format it prints a warning, and up to
    2.7 gives a zip.
    """
    if (storage := compat.storage_type_name(tensor.dtype)) is not None:
        return _header(storage, tuple(tensor.shape)), _memory_of(tensor)
    file = io.BytesIO()  # On a full disk, torch's own writer can abort the process.
    try:
        torch.save(tensor, file)  # Only zip can hold float8.
    except KeyError:
        raise RuntimeError(f"torch {torch.__version__} cannot save {tensor.dtype}") from None
    return (file.getbuffer(),)


@lru_cache(maxsize=4096)
def _header(storage: str, shape: tuple[int, ...]) -> bytes:
    """Five pickles of protocol 2, and the number of elements."""
    count = math.prod(shape)
    strides = [math.prod(max(size, 1) for size in shape[at + 1 :]) for at in range(len(shape))]
    key, kind = _string(_STORAGE_KEY), _name("torch", storage)
    memory = _tuple(_string("storage"), kind, key, _string("cpu"), _integer(count), b"N") + b"Q"
    layout = _integer(0), _tuple(*map(_integer, shape)), _tuple(*map(_integer, strides))
    no_gradient, no_hooks = b"\x89", _name("collections", "OrderedDict") + b")R"
    arguments = _tuple(memory, *layout, no_gradient, no_hooks)
    pickles = (
        _integer(_MAGIC),
        _integer(_VERSION),
        b"}" + _string("little_endian") + b"\x88s",
        _name(*compat.REBUILD_TENSOR) + arguments + b"R",
        b"]" + key + b"a",
    )
    return b"".join(b"\x80\x02" + each + b"." for each in pickles) + struct.pack("<q", count)


def _integer(number: int) -> bytes:
    size = number.bit_length() // 8 + 1
    return bytes([0x8A, size]) + number.to_bytes(size, "little")


def _string(text: str) -> bytes:
    return b"X" + struct.pack("<I", len(text)) + text.encode("ascii")


def _name(module: str, name: str) -> bytes:
    return f"c{module}\n{name}\n".encode("ascii")


def _tuple(*items: bytes) -> bytes:
    return b"(" + b"".join(items) + b"t"
