"""An honest device whose kernels are not the CPU's: other formulas, and other orders of sums."""

import math

import numpy as np
import torch
from torch._decomp import decomposition_table

from probe_proto.call import leaves, map_leaves
from probe_proto.torch_operators import base_name
from probe_server.replay import schemas

aten = torch.ops.aten


def _one_by_one(terms):
    """Sum the last dimension from its far end, in float32."""
    running = np.cumsum(terms.float().flip(-1).numpy(), axis=-1, dtype=np.float32)
    return torch.as_tensor(running[..., -1])


def _reduce(a, mean):
    dims = sorted(d % a.self.dim() for d in a.get("dim") or range(a.self.dim()))
    kept = a.self.dim() - len(dims)
    terms = a.self.movedim(dims, list(range(kept, a.self.dim()))).flatten(kept)
    total = _one_by_one(terms) / (terms.shape[-1] if mean else 1)
    shape = [1 if d in dims else size for d, size in enumerate(a.self.shape)]
    return (total.reshape(shape) if a.get("keepdim") else total).to(a.dtype or a.self.dtype)


def _product(left, right):
    """One rank-1 update after another, from the last, in float32."""
    total = torch.zeros(*left.shape[:-1], right.shape[-1])
    for k in reversed(range(left.shape[-1])):
        total += left[..., k, None].float() * right[..., k, None, :].float()
    return total.to(left.dtype)


def _attention(a):
    """Unfused, so that the scores and the weights are rounded to the tensors' dtype."""
    repeats = a.query.shape[1] // a.key.shape[1]
    key, value = (t.repeat_interleave(repeats, 1) for t in (a.key, a.value))
    scores = _product(a.query, key.mT) * (a.scale or a.query.shape[-1] ** -0.5)
    if a.attn_mask is not None:
        scores = scores + a.attn_mask
    if a.is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -math.inf)
    output = _product(scores.float().softmax(-1).to(value.dtype), value)
    layout = output.transpose(1, 2).contiguous().transpose(1, 2)
    return layout, scores.float().logsumexp(-1)


def _in_single(function):
    return lambda a: function(a.self.float()).to(a.self.dtype)


_KERNELS = {
    aten.sum.default: lambda a: _reduce(a, mean=False),
    aten.sum.dim_IntList: lambda a: _reduce(a, mean=False),
    aten.mean.default: lambda a: _reduce(a, mean=True),
    aten.mean.dim: lambda a: _reduce(a, mean=True),
    aten.mm.default: lambda a: _product(a.self, a.mat2),
    aten.bmm.default: lambda a: _product(a.self, a.mat2),
    aten.addmm.default: lambda a: _product(a.mat1, a.mat2) * a.alpha + a.self * a.beta,
    aten.exp.default: _in_single(lambda x: torch.exp2(x * math.log2(math.e))),
    aten.sigmoid.default: _in_single(lambda x: 1 / (1 + torch.exp2(x * -math.log2(math.e)))),
    aten.rsqrt.default: _in_single(lambda x: 1 / x.sqrt()),
    aten.tanh.default: _in_single(
        lambda x: -torch.expm1(-2 * x.abs()) / (1 + torch.exp(-2 * x.abs())) * x.sign()
    ),
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
}


def second_device(operator, args, kwargs):
    arguments = schemas.bind(operator, args, kwargs)
    tensors = arguments.tensors()
    if not tensors or not tensors[0].is_floating_point() or not tensors[0].numel():
        return operator(*args, **kwargs)
    if operator in _KERNELS and tensors[0].dim() and tensors[0].dtype != torch.float64:
        return _KERNELS[operator](arguments)
    if "convolution" in base_name(operator):
        with torch.backends.mkldnn.flags(enabled=False):  # By im2col, and in float32.
            return _through_single(operator, args, kwargs, tensors[0].dtype)
    if operator in decomposition_table and torch.Tag.nondeterministic_seeded not in operator.tags:
        if schemas.written(operator):
            result = decomposition_table[operator](*args, **kwargs)
            return result if operator._schema.returns else None
        return _like_the_cpu(operator, args, kwargs)
    return operator(*args, **kwargs)


def _through_single(operator, args, kwargs, dtype):
    def cast(to):
        return lambda leaf: leaf.to(to) if isinstance(leaf, torch.Tensor) else leaf

    return map_leaves(cast(dtype), operator(*map_leaves(cast(torch.float32), args), **kwargs))


def _like_the_cpu(operator, args, kwargs):
    """Run the decomposition. Autograd expects the CPU's strides and dtypes, so keep those."""
    copies = map_leaves(lambda v: v.clone() if isinstance(v, torch.Tensor) else v, args)
    result = operator(*copies, **kwargs)
    parts = decomposition_table[operator](*args, **kwargs)
    if parts is NotImplemented:
        return operator(*args, **kwargs)
    for target, part in zip(leaves(result), leaves(parts), strict=True):
        if isinstance(target, torch.Tensor) and part is not None and target.shape == part.shape:
            target.copy_(part)
    return result
