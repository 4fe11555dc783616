"""Tensors as `.pt` files, in the format of torch.save that is a header and then the raw bytes.

The zip format costs a checksum that torch.load never looks at, and pickling a header costs more
than writing a small tensor. So torch writes each header once, for all tensors of its kind.
"""

import ctypes
import io

import torch

_MOST_HEADERS = 4096
_headers: dict[tuple[torch.dtype, torch.Size], bytes] = {}


def memory_of(tensor: torch.Tensor) -> memoryview:
    """`tensor` comes from `statistics.on_host`, and must outlive the result."""
    size = tensor.numel() * tensor.element_size()
    return memoryview((ctypes.c_char * size).from_address(tensor.data_ptr()) if size else b"")


def parts_of(tensor: torch.Tensor) -> tuple[bytes | memoryview, ...]:
    """Return the file's contents, on the terms of `memory_of`."""
    kind, values = (tensor.dtype, tensor.shape), memory_of(tensor)
    if (header := _headers.get(kind)) is not None:
        return header, values
    file = io.BytesIO()  # On a full disk, torch's own writer can abort the process.
    if tensor.dtype not in torch.storage._dtype_to_storage_type_map():  # Only zip can hold float8.
        torch.save(tensor, file)
        return (file.getbuffer(),)
    torch.save(tensor, file, _use_new_zipfile_serialization=False)
    whole = file.getbuffer()
    if len(_headers) >= _MOST_HEADERS:
        _headers.clear()
    _headers[kind] = bytes(whole[: len(whole) - len(values)])
    return (whole,)
