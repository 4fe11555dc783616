"""A device named `gpu` that computes in float64, which an NPU cannot, and has a GPU's troubles.

Its tensors are host memory under another dispatch key, and its kernels are the CPU's.
"""

import os
import types

import torch
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_libraries, _poisoned = [], []


def _pointed(tensor, storage, like):
    with torch._C._AutoDispatchBelowADInplaceOrView():
        layout = like.storage_offset(), like.shape, like.stride()
        aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, *layout)
    return tensor


def _to_host(value):
    if isinstance(value, torch.Tensor) and value.device.type == "gpu":
        return _pointed(torch.empty(0, dtype=value.dtype), value.untyped_storage().host, value)
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _to_device(value):
    if not isinstance(value, torch.Tensor):
        return value
    memory = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device("gpu:0"), memory.nbytes()
    )
    storage.host = memory
    return _pointed(torch._C._acc.create_empty_tensor((0,), value.dtype), storage, value)


def _copy_from(source, target, non_blocking=False):
    _to_host(target).copy_(_to_host(source))
    return target


def install(log):
    """`log` gets a line for each `tanh`, with the process and whether TF32 is allowed."""

    def run(overload, *args, **kwargs):
        name = overload.overloadpacket.__name__
        if overload.is_view:
            return overload.redispatch(_CPU, *args, **kwargs)
        if name == "cos" or _poisoned:
            _poisoned.append(name)
            raise RuntimeError("CUDA error: device-side assert triggered")
        if name == "exp":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 9.00 GiB")
        if name in ("sin", "histc"):
            raise NotImplementedError(f"{name} is not implemented for 'Double'")
        if name == "tanh":
            tf32 = torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32
            with log.open("a") as file:
                print(os.getpid(), tf32, file=file)
        result = overload(*tree_map(_to_host, args), **tree_map(_to_host, kwargs))
        if overload._schema.is_mutable:
            return kwargs.get("out", args[0])
        return tree_map(_to_device, result)

    module = types.ModuleType("gpu")
    module.set_device = module.synchronize = lambda device: None
    _setup_privateuseone_for_python_backend("gpu", backend_module=module)
    _libraries.extend([torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")])
    _libraries[0].fallback(run, "PrivateUse1")
    _libraries[1].impl("_copy_from", _copy_from, "PrivateUse1")
