"""`torch.autocast("npu")`, for the operators that common models use."""

import functools

import torch
from torch.utils._pytree import tree_map

_KEY = "AutocastPrivateUse1"
_LOWERED = (
    "addmm", "baddbmm", "bmm", "conv1d", "conv2d", "conv3d", "convolution", "einsum", "linear",
    "matmul", "mm", "scaled_dot_product_attention",
)  # fmt: skip
_IN_FLOAT32 = (
    "exp", "group_norm", "layer_norm", "log", "log_softmax.int", "mse_loss", "nll_loss",
    "pow.Tensor_Scalar", "rsqrt", "softmax.int", "sum", "sum.dim_IntList",
)  # fmt: skip
_fallback = torch.library.Library("_", "IMPL")
_library = torch.library.Library("aten", "IMPL")


def install():
    _fallback.fallback(torch.library.fallthrough_kernel, _KEY)
    for name in (*_LOWERED, *_IN_FLOAT32):
        packet, _, variant = name.partition(".")
        overload = getattr(getattr(torch.ops.aten, packet), variant or "default")
        _library.impl(name, functools.partial(_cast_and_run, overload, name in _LOWERED), _KEY)


def _cast_and_run(overload, lowered, *args, **kwargs):
    dtype = torch.get_autocast_dtype("npu") if lowered else torch.float32

    def cast(value):
        floating = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.to(dtype) if floating and value.is_npu else value

    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))
    with torch._C._ExcludeDispatchKeyGuard(keys), torch._C.DisableTorchFunction():
        return overload(*tree_map(cast, args), **tree_map(cast, kwargs))
