"""Watches the kernels that an API comes to on the device, and copies them where asked."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from probe_proto.call import Call, Site
from probe_proto.torch_operators import computes, is_random
from probe_server.offline.device import Device
from probe_server.offline.values import Reader, tensors_among


class Kernel(NamedTuple):
    operator: Any
    results: list[torch.Tensor]
    call: Call | None


class Watch(TorchDispatchMode):
    def __init__(self, device: Device, copies: bool) -> None:
        TorchDispatchMode.__init__(self)
        self.kernels: list[Kernel] = []  # Those that compute.
        self._device = device
        self._copies = copies

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @property
    def draws(self) -> bool:
        """Whether a kernel is random. A draw can be followed only kernel by kernel."""
        return any(is_random(kernel.operator) for kernel in self.kernels)

    @property
    def calls(self) -> list[Call]:
        return [kernel.call for kernel in self.kernels if kernel.call is not None]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not computes(func):
            return func(*args, **kwargs)
        if not self._copies:
            self.kernels.append(Kernel(func, [], None))
            return func(*args, **kwargs)
        reader = Reader()
        self._device.synchronize()
        call = Call(str(func), Site(), str(func._schema), *reader.arguments(args, kwargs))
        result = func(*args, **kwargs)
        self._device.synchronize()
        call = replace(
            call,
            result=reader.value(result),
            writes=reader.writes(tensors_among(args, list(kwargs.values())), call.inputs),
            precision=self._device.precision,
        )
        self.kernels.append(Kernel(func, tensors_among(result), call))
        return result
