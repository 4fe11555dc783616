"""The device's derivative formulas, paired as in op-plugin's derivatives.yaml.

A formula takes the call's arguments by name with its `results`, and then the gradients of those.
It returns the gradients of the inputs that its row names.
"""

import functools
import types

import torch

from torch_npu import faults
from torch_npu.fused.registry import bind

aten, npu = torch.ops.aten, torch.ops.npu
_libraries = {name: torch.library.Library(name, "IMPL") for name in ("aten", "npu")}
# As the backward operators name them.
_ATTENTION_RESULTS = (
    "attention_in", "softmax_max", "softmax_sum", "softmax_in", "seed", "offset", "numels",
)  # fmt: skip


def _attention(backward):
    def formula(call, grad, *ignored):
        given = dict(vars(call), dy=grad, scale_value=call.scale)
        given.update(zip(_ATTENTION_RESULTS, call.results, strict=False))
        overload = getattr(npu, backward).default
        return overload(**{a.name: given[a.name] for a in overload._schema.arguments})

    return formula


def _linear(call, grad):
    return (*npu.npu_linear_backward(grad, call.input, call.weight), grad)


def _dropout(call, grad, *ignored):
    scale = 1.0 if not call.train else 0.0 if call.p == 1 else 1 / (1 - call.p)
    return aten.native_dropout_backward(grad, call.results[1], scale)


def _permute(call, grad, *ignored):
    copies = 1 if call.indices.dim() == 1 else call.indices.shape[-1]
    return npu.npu_moe_token_permute_grad_v2(
        grad, call.results[1], len(call.tokens), call.tokens.dtype, copies, call.padded_mode
    )


def _unpermute(call, grad, *ignored):
    tokens = call.permuted_tokens
    return npu.npu_moe_token_unpermute_grad_v2(
        grad, call.sorted_indices, len(tokens), tokens.dtype, call.probs, call.padded_mode,
        call.restore_shape, call.results[1],
    )  # fmt: skip


def _cross_entropy(call, grad, *ignored):
    return npu.npu_cross_entropy_loss_backward(
        grad, call.results[1], call.target, call.weight, None, call.results[3], call.reduction,
        call.ignore_index, call.label_smoothing, call.lse_square_scale_for_zloss,
    )  # fmt: skip


# The operator, its differentiable inputs, and the formula.
_FORMULAS = (
    ("aten.matmul", "self other", lambda c, g: aten.matmul_backward(
        g, c.self, c.other, [c.self.requires_grad, c.other.requires_grad])),
    ("aten.native_dropout", "input", _dropout),
    ("npu._npu_dropout", "self", lambda c, g, _: npu.npu_dropout_backward(g, c.results[1], c.p)),
    ("npu._npu_format_cast", "self", lambda c, g: g),
    ("npu._npu_dtype_cast", "self", lambda c, g: npu._npu_dtype_cast_backward(g, c.self.dtype)),
    ("npu.npu_dtype_cast", "self", lambda c, g: npu.npu_dtype_cast_backward(
        g, c.self.dtype, c.dtype, c.input_dtype)),
    ("npu.npu_rms_norm", "self gamma", lambda c, g, _: npu.npu_rms_norm_backward(
        g, c.self, c.gamma, c.results[1])),
    ("npu.npu_add_layer_norm", "x1 x2 gamma beta", lambda c, *g: npu.npu_add_layer_norm_backward(
        g[0], c.x1, c.x2, c.results[2], c.results[1], c.gamma, g[3])),
    ("npu.npu_rotary_mul", "self r1 r2", lambda c, g: npu.npu_rotary_mul_backward(
        g, c.self, c.r1, c.r2, c.rotary_mode)),
    ("npu.npu_scaled_masked_softmax", "x", lambda c, g: npu.npu_scaled_masked_softmax_backward(
        g, c.results[0], c.mask, c.scale, c.fixed_triu_mask)),
    ("npu.npu_swiglu", "self", lambda c, g: npu.npu_swiglu_backward(g, c.self, c.dim)),
    ("npu.fast_gelu", "self", lambda c, g: npu.npu_fast_gelu_backward(g, c.self)),
    ("npu.npu_fast_gelu", "self", lambda c, g: npu.npu_fast_gelu_backward(g, c.self)),
    ("npu.npu_gelu", "self", lambda c, g: npu.npu_gelu_backward(
        g, c.self, approximate=c.approximate)),
    ("npu.npu_silu", "self", lambda c, g: npu.npu_silu_backward(g, c.self, c.results[0])),
    ("npu.npu_mish", "self", lambda c, g: npu.npu_mish_backward(g, c.self)),
    ("npu.npu_geglu", "self", lambda c, g, _: npu.npu_geglu_grad(
        g, c.self, c.results[1], c.dim, c.approximate, c.activate_left)),
    ("npu.npu_fusion_attention", "query key value pse sink",
        _attention("npu_fusion_attention_grad")),
    ("npu.npu_fusion_attention_v2", "query key value pse query_rope key_rope sink",
        _attention("npu_fusion_attention_grad_v2")),
    ("npu.npu_fusion_attention_v3", "query key value pse sink",
        _attention("npu_fusion_attention_grad_v3")),
    ("npu.npu_linear", "input weight bias", _linear),
    ("npu.npu_confusion_transpose", "self", lambda c, g: npu.npu_confusion_transpose_backward(
        g, c.perm, c.self.shape, not c.transpose_first)),
    ("npu.npu_moe_token_permute", "tokens", _permute),
    ("npu._npu_moe_token_unpermute", "permuted_tokens probs", _unpermute),
    ("npu.npu_cross_entropy_loss", "input", _cross_entropy),
)  # fmt: skip
# Elsewhere only the first result is differentiable.
_ALSO_DIFFERENTIABLE = {"npu.npu_add_layer_norm": 3}


def install():
    for name, inputs, formula in _FORMULAS:
        namespace, _, short = name.partition(".")
        overload = getattr(getattr(torch.ops, namespace), short).default
        run = functools.partial(_run, overload, inputs.split(), formula)
        _libraries[namespace].impl(short, run, "AutogradPrivateUse1")


def _run(overload, inputs, formula, *args, **kwargs):
    arguments = bind(overload, args, kwargs)
    with torch._C.DisableTorchFunction():
        return _Node.apply((overload, inputs, formula, list(arguments)), *arguments.values())


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(context, row, *values):
        overload, _, _, names = context.row = row
        with torch._C._AutoDispatchBelowAutograd():
            result = overload(**dict(zip(names, values, strict=True)))
        results = result if isinstance(result, tuple) else (result,)
        kept = (*values, *results)
        context.plain = [None if isinstance(value, torch.Tensor) else value for value in kept]
        context.save_for_backward(*(v if isinstance(v, torch.Tensor) else None for v in kept))
        differentiable = (0, _ALSO_DIFFERENTIABLE.get(str(overload.overloadpacket)))
        context.mark_non_differentiable(
            *(r for i, r in enumerate(results) if i not in differentiable and torch.is_tensor(r))
        )
        context.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(context, *grads):
        overload, inputs, formula, names = context.row
        pairs = zip(context.saved_tensors, context.plain, strict=True)
        kept = [plain if tensor is None else tensor for tensor, plain in pairs]
        call = types.SimpleNamespace(**dict(zip(names, kept, strict=False)))
        call.results = kept[len(names) :]
        with torch._C.DisableTorchFunction():
            found = formula(call, *grads)
            found = dict(zip(inputs, found if isinstance(found, tuple) else [found], strict=True))
            first = found[inputs[0]]
            if first is not None and faults.is_planted(f"derivative:{overload.overloadpacket}"):
                found[inputs[0]] = first / 2
        needed = zip(names, context.needs_input_grad[1:], strict=True)
        return None, *(found.get(name) if wanted else None for name, wanted in needed)
