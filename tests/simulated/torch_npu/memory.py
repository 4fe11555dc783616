"""Device tensors, which are host memory under another dispatch key."""

import torch

ND, FRACTAL_NZ = 2, 29
PLAIN_FORMATS = (0, 1, ND, 30)
TILE = 16
DEVICE = "npu:0"
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == "npu"


def format_of(tensor):
    return getattr(tensor.untyped_storage(), "acl_format", ND)


def is_private(tensor):
    return format_of(tensor) not in PLAIN_FORMATS


def to_device(host):
    """Return a device tensor that owns the memory of `host`."""
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    point(tensor, host)
    return tensor


def point(tensor, host):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device(DEVICE), memory.nbytes()
    )
    storage.host = memory
    _set(tensor, storage, host)


def to_host(tensor):
    """Return the logical tensor. It is an alias, unless the format is private."""
    memory = getattr(tensor.untyped_storage(), "host", None)
    if memory is None or tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    if is_private(tensor):
        memory = _transpose_tiles(memory, tensor.dtype).untyped_storage()
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    _set(host, memory, tensor)
    torch._C._set_conj(host, tensor.is_conj())
    torch._C._set_neg(host, tensor.is_neg())
    return host.requires_grad_(tensor.requires_grad)


def write_back(tensor, host):
    """Make `tensor` show what a kernel did to `host`, which came from `to_host`."""
    storage = tensor.untyped_storage()
    if is_private(tensor):
        storage.host.copy_(_transpose_tiles(host.untyped_storage(), host.dtype).untyped_storage())
    elif storage.data_ptr() != host.untyped_storage().data_ptr():
        point(tensor, host)
    elif (tensor.shape, tensor.stride()) != (host.shape, host.stride()):
        _set(tensor, storage, host)


def in_format(host, acl_format):
    """Return a device copy of `host`. A private format is padded to whole tiles, and shuffled."""
    private = acl_format not in PLAIN_FORMATS
    flat = host.new_zeros(host.numel() + (-host.numel() % TILE**2 if private else 0))
    flat[: host.numel()] = host.flatten()
    if private:
        flat = _transpose_tiles(flat.untyped_storage(), flat.dtype)
    tensor = to_device(flat[: host.numel()].view(host.shape))
    tensor.untyped_storage().acl_format = acl_format
    return tensor


def _transpose_tiles(memory, dtype):
    """It is its own inverse."""
    tiles = torch.empty(0, dtype=dtype, device="cpu").set_(memory).view(-1, TILE, TILE)
    return tiles.mT.flatten()


def _set(tensor, storage, like):
    with torch._C._AutoDispatchBelowADInplaceOrView():
        torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
            CPU_KEYS, tensor, storage, like.storage_offset(), like.shape, like.stride()
        )
