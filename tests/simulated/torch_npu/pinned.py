"""Pinned host memory, which a device written in Python has no allocator for."""

import functools

import torch

_library = torch.library.Library("aten", "IMPL")


def pin(host):
    host.untyped_storage().page_locked = True
    return host


def is_pinned(host, device=None):
    return getattr(host.untyped_storage(), "page_locked", False)


def install():
    _library.impl("is_pinned", is_pinned, "CPU")
    _library.impl("_pin_memory", lambda host, device=None: pin(host.clone()), "CPU")
    for overload in (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default):
        select = torch.library.get_kernel(overload, "BackendSelect")
        allocate = functools.partial(_allocate, select)
        _library.impl(overload, allocate, "BackendSelect", with_keyset=True)


def _allocate(select, keys, *args, pin_memory=None, **kwargs):
    tensor = select.call_boxed(keys, *args, **kwargs)
    return pin(tensor) if pin_memory else tensor
