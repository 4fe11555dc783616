"""Formats, casts and the overflow flag."""

import torch

from torch_npu import chip, dispatch, memory, streams
from torch_npu.fused.registry import kernel

# c10::ScalarType's numbers, which PyTorch passes for a dtype where a schema says `int`.
_DTYPES = {
    0: torch.uint8, 1: torch.int8, 2: torch.int16, 3: torch.int32, 4: torch.int64,
    5: torch.float16, 6: torch.float32, 7: torch.float64, 11: torch.bool, 15: torch.bfloat16,
}  # fmt: skip


@kernel("get_npu_format(Tensor self) -> int", on_device=True)
def get_format(self):
    return memory.format_of(self)


@kernel("get_storage_size(Tensor self) -> int", on_device=True)
def get_storage_size(self):
    return self.untyped_storage().nbytes() // self.element_size()


@kernel("_npu_format_cast(Tensor self, int acl_format) -> Tensor", on_device=True)
def format_cast(self, acl_format):
    streams.current_stream().advance()
    with dispatch.inside_kernel():
        return memory.in_format(memory.to_host(self), acl_format)


@kernel(
    "_npu_dtype_cast(Tensor self, ScalarType dtype) -> Tensor",
    "npu_dtype_cast(Tensor self, int dtype, int? input_dtype=None) -> Tensor",
)
def dtype_cast(self, dtype):
    return self.to(_DTYPES.get(dtype, dtype), copy=True)


@kernel(
    "_npu_dtype_cast_backward(Tensor grad, ScalarType dtype) -> Tensor",
    "npu_dtype_cast_backward(Tensor grad, ScalarType dtype, int? grad_dtype=None,"
    " int? input_dtype=None) -> Tensor",
)
def dtype_cast_backward(grad, dtype):
    return dtype_cast(grad, dtype)


@kernel("npu_alloc_float_status(Tensor self) -> Tensor")
def alloc_float_status():
    return torch.zeros(8)


@kernel("npu_get_float_status(Tensor self, int mode=0) -> Tensor")
def get_float_status():
    return torch.full((8,), float(chip.overflowed))


@kernel("npu_clear_float_status(Tensor self, int mode=0) -> Tensor")
def clear_float_status():
    chip.overflowed = False
    return torch.zeros(8)
