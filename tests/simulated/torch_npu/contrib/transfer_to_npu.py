"""Importing this makes a script that was written for CUDA run on the simulated device."""

import functools

import torch
import torch._dynamo  # It must see the names as they were.

from torch_npu import npu

_FACTORIES = ("arange", "empty", "full", "ones", "rand", "randint", "randn", "tensor", "zeros")


def _renamed(value):
    if isinstance(value, str | torch._C.device) and str(value).startswith("cuda"):
        return str(value).replace("cuda", "npu")
    return value


def _redirect(owner, name):
    original = getattr(owner, name)

    @functools.wraps(original)
    def redirected(*args, **kwargs):
        return original(*map(_renamed, args), **{k: _renamed(v) for k, v in kwargs.items()})

    setattr(owner, name, redirected)


class _LikeDevice(type):
    def __instancecheck__(cls, value):
        return isinstance(value, torch._C.device)


class _Device(metaclass=_LikeDevice):
    """torch_npu 2.1 puts such a class in place of `torch.device`."""

    def __new__(cls, *args):
        return torch._C.device(*args)


class _Generator(torch.Generator):
    """The device's own generators are no instances of it."""


for _name in _FACTORIES:
    _redirect(torch, _name)
for _owner, _name in ((torch.Tensor, "to"), (torch.nn.Module, "to"), (torch.autocast, "__init__")):
    _redirect(_owner, _name)
for _name in vars(npu).keys() & vars(torch.cuda).keys():
    if not _name.startswith("_"):
        setattr(torch.cuda, _name, getattr(npu, _name))
torch.cuda.CUDAGraph = npu.NPUGraph
torch.device = _Device
torch.Generator = _Generator
torch.Tensor.cuda = torch.Tensor.npu
torch.Tensor.is_cuda = torch.Tensor.is_npu
torch.nn.Module.cuda = torch.nn.Module.npu
