"""Calls that have no kernel on MindSpore's CPU, with PyTorch in the place of the NPU."""

from dataclasses import replace
from itertools import count

import numpy as np
import torch

from probe_proto.call import MINDSPORE, Call, Site, Tensor, leaves, map_leaves
from probe_proto.torch_values import read_elements, to_symbol
from tests.server.mindspore.drawn import Dtype, T
from tests.server.mindspore.recorder import mapped

_storages = count()


def wire(value):
    if not torch.is_tensor(value):
        return to_symbol(value) or value
    value, dtype = value.contiguous(), str(value.dtype).removeprefix("torch.")
    return Tensor(dtype, tuple(value.shape), value.stride(), read_elements(value), next(_storages))


def drawn(spec):
    random = np.random.default_rng(0)

    def make(leaf):
        if isinstance(leaf, T):
            tensor = torch.from_numpy(leaf.drawn(random, "float32"))
            return tensor.long() if tensor.dtype == torch.int32 else tensor
        return getattr(torch, leaf.name) if isinstance(leaf, Dtype) else leaf

    return mapped(make, spec)


def calls(operator, kernel, /, *args, **kwargs):
    """Return the forward call, and the backward one if `kernel` can be differentiated."""

    def run(change):
        values = map_leaves(change, (args, list(kwargs.values())))
        result = kernel(*values[0], **dict(zip(kwargs, values[1], strict=True)))
        return result, [value for value in leaves(values) if torch.is_tensor(value)]

    call = Call(
        operator,
        args=map_leaves(wire, args),
        kwargs={key: map_leaves(wire, value) for key, value in kwargs.items()},
        framework=MINDSPORE,
    )
    result, tensors = run(lambda v: v.clone() if torch.is_tensor(v) else v)
    after = enumerate(map(wire, tensors))
    writes = {at: tensor for at, tensor in after if tensor.data != call.inputs[at].data}
    found = [replace(call, result=map_leaves(wire, result), writes=writes)]
    if writes or result is None or "batch_norm" in operator:
        return found

    def fresh(value):
        return value.clone().requires_grad_(value.is_floating_point())

    result, tensors = run(lambda v: fresh(v) if torch.is_tensor(v) else v)
    outputs = [output for output in leaves(result) if torch.is_tensor(output)]
    incoming = [torch.randn_like(output) if output.requires_grad else None for output in outputs]
    if pairs := [pair for pair in zip(outputs, incoming, strict=True) if pair[1] is not None]:
        torch.autograd.backward(*zip(*pairs, strict=True))
        backward = replace(
            call,
            site=Site(backward=True),
            result=[wire(tensor.grad) for tensor in tensors],
            outputs=map_leaves(wire, result),
            incoming=map_leaves(wire, incoming),
        )
        found.append(backward)
    return found
