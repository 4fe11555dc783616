"""Tensors as `.pt` files, in the format of torch.save that is a header and then the raw bytes.

The zip format costs a checksum that torch.load never looks at. The header is written here, since
torch_npu patches torch.save: asked for this format it prints a warning, and up to 2.7 gives a zip.
"""

import ctypes
import io
import math
import struct
from functools import lru_cache

import torch

_MAGIC = 0x1950A86A20F9469CFC6C
_VERSION = 1001
_STORAGE_KEY = "0"


def memory_of(tensor: torch.Tensor) -> memoryview:
    """`tensor` comes from `statistics.on_host`, and must outlive the result."""
    size = tensor.numel() * tensor.element_size()
    return memoryview((ctypes.c_char * size).from_address(tensor.data_ptr()) if size else b"")


def parts_of(tensor: torch.Tensor) -> tuple[bytes | memoryview, ...]:
    """Return the file's contents, on the terms of `memory_of`."""
    if (storage := torch.storage._dtype_to_storage_type_map().get(tensor.dtype)) is not None:
        return _header(storage, tuple(tensor.shape)), memory_of(tensor)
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
    key, kind = _text(_STORAGE_KEY), _name("torch", storage)
    memory = _tuple(_text("storage"), kind, key, _text("cpu"), _integer(count), b"N") + b"Q"
    layout = _integer(0), _tuple(*map(_integer, shape)), _tuple(*map(_integer, strides))
    no_gradient, no_hooks = b"\x89", _name("collections", "OrderedDict") + b")R"
    arguments = _tuple(memory, *layout, no_gradient, no_hooks)
    pickles = (
        _integer(_MAGIC),
        _integer(_VERSION),
        b"}" + _text("little_endian") + b"\x88s",
        _name("torch._utils", "_rebuild_tensor_v2") + arguments + b"R",
        b"]" + key + b"a",
    )
    return b"".join(b"\x80\x02" + each + b"." for each in pickles) + struct.pack("<q", count)


def _integer(number: int) -> bytes:
    size = number.bit_length() // 8 + 1
    return bytes([0x8A, size]) + number.to_bytes(size, "little")


def _text(text: str) -> bytes:
    return b"X" + struct.pack("<I", len(text)) + text.encode("ascii")


def _name(module: str, name: str) -> bytes:
    return f"c{module}\n{name}\n".encode("ascii")


def _tuple(*items: bytes) -> bytes:
    return b"(" + b"".join(items) + b"t"
