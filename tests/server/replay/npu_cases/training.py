"""The fused operators of training."""

import torch
from torch.nn import functional as F

from tests.server.replay.calls import gradients
from tests.server.replay.npu_cases import Case, fine


def rms_norm(x, gamma, eps=1e-6):
    axes = tuple(range(-gamma.dim(), 0))
    power = torch.linalg.vector_norm(x, dim=axes, keepdim=True) ** 2 / gamma.numel()
    return F.rms_norm(x, gamma.shape, gamma, eps), (power + eps) ** -0.5


def layer_norm(x, gamma, beta, eps=1e-5):
    return torch.native_layer_norm(x, gamma.shape, gamma, beta, eps)


def group_norm_swish(x, groups, weight, bias, eps=1e-5, slope=1.0):
    y, mean, rstd = torch.native_group_norm(
        x, weight, bias, len(x), x.shape[1], x[0, 0].numel(), groups, eps
    )
    return F.silu(y * slope) / slope, mean, rstd


def rms_backward_arguments(t, *shape):
    x, gamma = t(6, 4, 40), t(*shape)
    return t(6, 4, 40), x, gamma, rms_norm(fine(x), fine(gamma))[1]


def add_layer_norm_backward(dy, x1, x2, rstd, mean, gamma, dsum):
    def loss(x1, x2, gamma, beta):
        return (layer_norm(x1 + x2, gamma, beta)[0] * dy).sum() + ((x1 + x2) * dsum).sum()

    return gradients(loss, None, x1, x2, gamma, gamma)


def add_layer_norm_backward_arguments(t):
    x1, x2, gamma = t(9, 48), t(9, 48), t(48)
    _, mean, rstd = layer_norm(fine(x1) + fine(x2), fine(gamma), None)
    return t(9, 48), x1, x2, rstd, mean, gamma, t(9, 48)


def deep_norm(x, gx, beta, gamma, alpha=0.3):
    return layer_norm(torch.add(gx, x, alpha=alpha), gamma, beta, 1e-6)


def deep_norm_backward_arguments(t):
    x, gx, gamma = t(9, 48), t(9, 48), t(48)
    return t(9, 48), x, gx, gamma, *deep_norm(fine(x), fine(gx), None, fine(gamma))[1:]


def group_norm_backward_arguments(t):
    x, weight, bias = t(3, 40, 5), t(40), t(40)
    saved = group_norm_swish(fine(x), 4, fine(weight), fine(bias))[1:]
    return t(3, 40, 5), x, 4, weight, bias, *(s.to(x.dtype) for s in saved), [True] * 3, 1.5


def rotary(x, cos, sin, mode="half", rotate=None):
    """Multiplying by i turns a pair of features."""
    if rotate is not None:
        return x * cos + torch.einsum("...i,ij", x, rotate) * sin
    if mode == "quarter":
        halves = (tensor.unflatten(-1, (2, -1)) for tensor in (x, cos, sin))
        return rotary(*halves).flatten(-2)
    if mode == "interleave-half":
        return rotary(x.unflatten(-1, (-1, 2)).mT.flatten(-2), cos, sin)
    axis, shape = (-2, (2, -1)) if mode == "half" else (-1, (-1, 2))
    turned = torch.complex(*x.unflatten(-1, shape).unbind(axis)) * 1j
    return x * cos + torch.stack([turned.real, turned.imag], axis).flatten(-2) * sin


def rotary_backward(grad, x, cos, sin, mode):
    return gradients(lambda *inputs: rotary(*inputs, mode), grad, x, cos, sin)


def angles(t):
    return t(1, 6, 1, 16).requires_grad_(), t(1, 6, 1, 16).requires_grad_()


def masked_softmax(x, mask, scale, triangle=False):
    return torch.softmax(torch.where(mask, -torch.inf, x * scale), -1)


def masked_softmax_backward_arguments(t):
    x, mask = t(2, 2, 8, 32), torch.rand(2, 1, 8, 32) < 0.3
    return t(2, 2, 8, 32), masked_softmax(fine(x), mask, 0.5).to(x.dtype), mask, 0.5, False


def masked_softmax_backward(grad, y, mask, scale, triangle):
    return torch.ops.aten._softmax_backward_data(grad, y, -1, y.dtype) * scale


def fast_gelu(x):
    return x / (1 + torch.exp(-1.702 * x))


def swiglu(x, dim=-1):
    gate, linear = x.chunk(2, dim)
    return F.glu(torch.cat([gate * linear, gate], dim), dim)


def geglu(x, dim=-1, approximate=1, left=False):
    linear, gate = x.chunk(2, dim)[:: -1 if left else 1]
    inner = torch.erf(gate / 2**0.5)
    if approximate:
        inner = torch.tanh((2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3))
    return gate * (1 + inner) / 2 * linear, gate * (1 + inner) / 2


def geglu_backward_arguments(t, *options):
    x = t(8, 64)
    gelu = geglu(fine(x), *options)[1].to(x.dtype)
    return t(*gelu.shape), x, gelu, *options


def gelu(x, approximate="none"):
    return geglu(torch.cat([x, x]), 0, approximate == "tanh")[1]


def mish(x):
    return x * torch.tanh(torch.log1p(x.exp()))


def backward_of(function, inputs=1, saved=0):
    """Return a kernel that takes a gradient, the inputs, the saved outputs and the options."""

    def kernel(grad, *args, **kwargs):
        options = args[inputs + saved :]
        return gradients(lambda *xs: function(*xs, *options, **kwargs), grad, *args[:inputs])

    return kernel


def confusion_transpose(x, perm, shape, transpose_first):
    letters = "abcd"[: len(perm)]
    equation = f"{letters}->{''.join(letters[axis] for axis in perm)}"
    if transpose_first:
        return torch.einsum(equation, x).reshape(shape)
    return torch.einsum(equation, x.reshape(shape))


def confusion_transpose_backward(middle):
    def kernel(grad, perm, shape, flag):
        x = grad.new_zeros(shape)
        return gradients(lambda x: confusion_transpose(x, perm, middle, not flag), grad, x)

    return kernel


def grouped_by_rows(owners):
    def kernel(x, weight, bias=None, split_item=0, **options):
        weights = weight[0] if len(weight) == 1 else torch.stack(weight)
        y = torch.einsum("mk,mkn->mn", torch.cat(x), weights[owners])
        y = y + bias[0][owners] if bias else y
        return [y] if split_item > 1 else [y[torch.tensor(owners) == g] for g in range(3)]

    return kernel


def grouped_by_terms(x, weight, **options):
    owners = F.one_hot(torch.tensor(OWNERS)).to(x[0].dtype)
    return [torch.einsum("mk,kg,kn->gmn", x[0], owners, weight[0])]


def grouping(groups, group_type=0, split_item=3, **options):
    return {"group_list": groups, "group_type": group_type, "split_item": split_item, **options}


def gating(x, finished, k):
    y, experts = x.softmax(-1).topk(k)
    rows = torch.arange(len(x))[:, None] + torch.arange(k) * len(x)
    return y, torch.where(finished[:, None], x.shape[-1], experts).int(), rows.int()


def permute(tokens, indices, limit=None):
    choices = sorted((int(e), i) for i, e in enumerate(indices.flatten()))
    rows = [next(r for r, (_, i) in enumerate(choices) if i == c) for c in range(len(choices))]
    copies = torch.stack([tokens[i // indices[0].numel()] for _, i in choices])
    return copies[:limit], torch.tensor(rows, dtype=torch.int32)


def unpermute(permuted, rows, probs=None):
    spread = F.one_hot(rows.long()).to(permuted.dtype)[:, : len(permuted)]
    if probs is not None:
        spread = (spread * probs.reshape(-1, 1)).unflatten(0, probs.shape).sum(1)
    return spread @ permuted


def unpermute_backward(permuted, grad, rows, probs):
    return gradients(lambda x, p: unpermute(x, rows, p), grad, permuted, probs)


def permute_backward(tokens, grad, indices, rows):
    return gradients(lambda x: permute(x, indices, len(grad)), grad, tokens)


def cross_entropy(x, target, weight=None, reduction="mean", ignore=-100, smoothing=0.0):
    loss = F.cross_entropy(
        x, target, weight, ignore_index=ignore, reduction=reduction, label_smoothing=smoothing
    )
    return loss.reshape(-1), x.log_softmax(-1), x.new_empty(0), x.new_empty(0)


def cross_entropy_backward(grad, log_prob, target, weight, grad_z, lse, *options):
    return gradients(lambda x: cross_entropy(x, target, weight, *options), grad, log_prob)


def cross_entropy_backward_arguments(t, size, weighted, *options):
    x = t(40, 50)
    weight = fine(t(50)).abs() if weighted else None
    return t(size), fine(x).log_softmax(-1).to(x.dtype), TARGETS, weight, None, None, *options


def soft_cross_entropy(x, labels):
    return F.cross_entropy(x, labels, reduction="none")


def kl_div(x, target, reduction=1, log_target=False):
    return torch.kl_div(x, target, reduction, log_target=log_target)


def kl_div_target_backward(grad, x, target, *options, **more):
    return gradients(lambda target: kl_div(x, target, *options, **more), grad, target)


OWNERS = [0] * 5 + [1] * 3 + [2] * 8
ENDS, SIZES = torch.tensor([5, 8, 16]), torch.tensor([5, 3, 8])
EXPERTS = torch.arange(24).reshape(12, 2) * 7 % 5
ROWS = permute(torch.zeros(12, 1), EXPERTS)[1]
TARGETS = torch.arange(40) * 13 % 50
INDEX = torch.arange(160).reshape(8, 20) * 7 % 9
REPEATS = torch.tensor([3, 0, 1, 4])

# fmt: off
CASES = [
    Case("npu_rms_norm", rms_norm, lambda t: (t(6, 8, 40), t(40)), (1,)),
    Case("npu_rms_norm", rms_norm, lambda t: (t(6, 4, 40), fine(t(4, 40)), 0.5), (1,)),
    Case("npu_gemma_rms_norm", lambda x, g: rms_norm(x, 1 + g), lambda t: (t(9, 40), t(40)), (1,)),
    Case("npu_add_rms_norm", lambda a, b, g: (*rms_norm(a + b, g), a + b),
         lambda t: (t(9, 40), t(9, 40), t(40)), (1,)),
    *(Case("npu_rms_norm_backward", backward_of(rms_norm, 2, 1),
           lambda t, shape=shape: rms_backward_arguments(t, *shape), (1,))
      for shape in ((40,), (4, 40))),
    Case("npu_layer_norm_eval", F.layer_norm, lambda t: (t(5, 4, 9), [4, 9], t(4, 9), None, 0.1)),
    Case("npu_add_layer_norm", lambda a, b, g, c, eps, _: (*layer_norm(a + b, g, c, eps), a + b),
         lambda t: (t(9, 48), t(9, 48), t(48), t(48), 0.01, True), (1, 2)),
    Case("npu_add_layer_norm_backward", add_layer_norm_backward,
         add_layer_norm_backward_arguments, (2, 3)),
    Case("npu_deep_norm", lambda *args: (*deep_norm(*args)[1:], deep_norm(*args)[0]),
         lambda t: (t(9, 48), t(9, 48), t(48), t(48), 0.7), (0, 1)),
    Case("npu_deep_norm_backward", lambda dy, x, gx, g, *_: gradients(deep_norm, dy, x, gx, g, g),
         deep_norm_backward_arguments, (2, 3)),
    Case("npu_group_norm_silu", lambda x, w, b, groups: group_norm_swish(x, groups, w, b),
         lambda t: (t(3, 8, 4, 5), t(8), None, 2)),
    Case("npu_group_norm_swish", group_norm_swish, lambda t: (t(3, 8, 9), 4, t(8), t(8), 0.1, 1.5)),
    Case("npu_group_norm_swish_grad",
         lambda grad, x, n, w, b, *_: gradients(
             lambda x, w, b: group_norm_swish(x, n, w, b, slope=1.5), grad, x, w, b),
         group_norm_backward_arguments),

    *(case for mode in ("half", "interleave", "quarter", "interleave-half") for case in (
        Case("npu_rotary_mul", rotary, lambda t, m=mode: (t(2, 6, 3, 16), *angles(t), m)),
        Case("npu_rotary_mul_backward", rotary_backward,
             lambda t, m=mode: (t(2, 6, 3, 16), t(2, 6, 3, 16), *angles(t), m)))),
    Case("npu_rotary_mul", rotary, lambda t: (t(2, 6, 3, 16), *angles(t), "half", t(16, 16))),
    Case("npu_scaled_masked_softmax", masked_softmax,
         lambda t: (t(2, 2, 8, 32), torch.rand(2, 1, 8, 32) < 0.3, 0.7)),
    Case("npu_scaled_masked_softmax_backward", masked_softmax_backward,
         masked_softmax_backward_arguments),

    Case("fast_gelu", fast_gelu, lambda t: (t(500) * 3,)),
    Case("npu_fast_gelu", fast_gelu, lambda t: (t(500) * 3,)),
    Case("npu_fast_gelu_backward", backward_of(fast_gelu), lambda t: (t(500), t(500) * 3)),
    *(case for form in ({}, {"approximate": "tanh"}) for case in (
        Case("npu_gelu", gelu, lambda t, form=form: (t(500) * 2, form)),
        Case("npu_gelu_backward", backward_of(gelu), lambda t, f=form: (t(500), t(500) * 2, f)))),
    Case("npu_gelu_mul", lambda x: geglu(x, -1, 0, True)[0], lambda t: (t(8, 64),)),
    Case("npu_silu", F.silu, lambda t: (t(500) * 3,)),
    Case("npu_silu_backward", backward_of(F.silu, 1, 1),
         lambda t: (t(500), x := t(500), F.silu(x))),
    Case("npu_mish", mish, lambda t: (t(500) * 3,)),
    Case("npu_mish_backward", backward_of(mish), lambda t: (t(500), t(500) * 3)),
    Case("npu_swiglu", swiglu, lambda t: (t(8, 64),)),
    Case("npu_swiglu", swiglu, lambda t: (t(8, 64), 0)),
    Case("npu_swiglu_backward", backward_of(swiglu), lambda t: (t(4, 64), t(8, 64), 0)),
    *(case for options in ((), (0, 0, True)) for case in (
        Case("npu_geglu", geglu, lambda t, o=options: (t(8, 64), *o)),
        Case("npu_geglu_grad", backward_of(geglu, 1, 1),
             lambda t, o=options: geglu_backward_arguments(t, *o)))),

    Case("npu_linear", lambda x, w, b: torch.einsum("mk,nk->mn", x, w) + b,
         lambda t: (t(9, 70), t(8, 70), t(8))),
    Case("npu_linear_backward", backward_of(F.linear, 2), lambda t: (t(9, 8), t(9, 70), t(8, 70))),
    *(Case("matmul_backward", lambda grad, a, b, mask: gradients(torch.matmul, grad, a, b),
           lambda t, a=a, b=b: (t(*(t(*a) @ t(*b)).shape), t(*a), t(*b), [True, True]))
      for a, b in [((9,), (9,)), ((9,), (9, 5)), ((3, 7, 9), (9,)), ((3, 7, 9), (9, 5)),
                   ((9,), (3, 9, 5)), ((2, 1, 7, 9), (3, 9, 5))]),
    Case("npu_grouped_matmul", grouped_by_rows(OWNERS),
         lambda t: ([t(16, 20)], [t(3, 20, 8)], grouping(ENDS, bias=[t(3, 8)]))),
    Case("npu_grouped_matmul", grouped_by_rows(OWNERS),
         lambda t: ([t(16, 20)], list(t(3, 20, 8)), grouping(SIZES, group_list_type=1))),
    Case("npu_grouped_matmul", grouped_by_rows([2] * 7 + [0] * 9),
         lambda t: ([t(16, 20)], [t(3, 20, 8)],
                    grouping(torch.tensor([[2, 7], [0, 9], [1, 0]]), group_list_type=2))),
    Case("npu_grouped_matmul.List", grouped_by_rows(OWNERS),
         lambda t: ([t(16, 20)], list(t(3, 20, 8)), grouping([5, 8, 16], split_item=1))),
    Case("npu_grouped_matmul", grouped_by_rows(OWNERS),
         lambda t: ([t(5, 20), t(3, 20), t(8, 20)], list(t(3, 20, 8)), grouping(None, -1, 0))),
    Case("npu_grouped_matmul", grouped_by_terms,
         lambda t: ([t(16, 9).T], [t(16, 8)], grouping(ENDS, 2))),

    Case("npu_confusion_transpose", confusion_transpose,
         lambda t: (t(2, 3, 4), [1, 2, 0], [12, 2], True)),
    Case("npu_confusion_transpose", confusion_transpose,
         lambda t: (t(6, 4), [1, 2, 0], [2, 3, 4], False)),
    Case("npu_confusion_transpose_backward", confusion_transpose_backward([12, 2]),
         lambda t: (t(12, 2), [1, 2, 0], [2, 3, 4], False)),
    Case("npu_confusion_transpose_backward", confusion_transpose_backward([2, 3, 4]),
         lambda t: (t(3, 4, 2), [1, 2, 0], [6, 4], True)),
    Case("npu_transpose", lambda x, perm: x.movedim(0, 2), lambda t: (t(2, 3, 4), [1, 2, 0])),
    Case("npu_sort_v2", lambda x, *_: x.topk(9, 0).values, lambda t: (t(9, 4), 0, True)),
    Case("npu_format_cast", lambda x, code: x.clone(), lambda t: (t(4, 5), 29)),
    Case("npu_format_cast.Tensor", lambda x, like: x.clone(), lambda t: (t(4, 5), t(4, 5))),
    Case("_npu_format_cast", lambda x, code: x.clone(), lambda t: (t(4, 5), 2)),
    Case("npu_gather_backward",
         lambda g, size, dim, i, _: gradients(lambda x: x.gather(dim, i), g, g.new_zeros(size)),
         lambda t: (t(8, 20), [8, 9], 1, INDEX, False)),
    Case("repeat_interleave_backward_int", backward_of(torch.repeat_interleave),
         lambda t: (t(120), t(4, 10), 3)),
    Case("repeat_interleave_backward_tensor", backward_of(torch.repeat_interleave),
         lambda t: (t(8, 20), t(4, 20), REPEATS, 0)),

    Case("npu_moe_gating_top_k_softmax", gating, lambda t: (t(40, 16), TARGETS < 9, 3)),
    Case("npu_moe_token_permute", permute, lambda t: (t(12, 16), EXPERTS)),
    Case("npu_moe_token_permute", permute, lambda t: (t(12, 16), EXPERTS[:, 0], 7)),
    Case("npu_moe_token_permute_grad", permute_backward,
         lambda t: (t(12, 16), t(20, 16), EXPERTS, ROWS)),
    Case("npu_moe_token_permute_grad_v2",
         lambda grad, rows, *_: permute_backward(grad[:12], grad, EXPERTS, rows),
         lambda t: (t(24, 16), ROWS, 12, t(1).dtype, 2)),
    Case("npu_moe_token_unpermute", unpermute, lambda t: (t(24, 16), ROWS)),
    Case("npu_moe_token_unpermute", unpermute, lambda t: (t(20, 16), ROWS, t(12, 2))),
    Case("_npu_moe_token_unpermute", lambda *args: (unpermute(*args), None),
         lambda t: (t(24, 16), ROWS, t(12, 2))),
    Case("npu_moe_token_unpermute_grad", unpermute_backward,
         lambda t: (t(24, 16), t(12, 16), ROWS, t(12, 2))),
    Case("npu_moe_token_unpermute_grad_v2",
         lambda grad, rows, n, dtype, probs, _, __, x: unpermute_backward(x, grad, rows, probs),
         lambda t: (t(12, 16), ROWS, 20, t(1).dtype, t(12, 2), False, None, t(20, 16))),

    *(case for size, weighted, options in [
        (1, False, ()), (40, True, ("none", 13)), (1, True, ("mean", 13, 0.2)),
        (1, False, ("sum",)),
    ] for case in (
        Case("npu_cross_entropy_loss", cross_entropy,
             lambda t, w=weighted, o=options: (
                 t(40, 50), TARGETS, fine(t(50)).abs() if w else None, *o)),
        Case("npu_cross_entropy_loss_backward", cross_entropy_backward,
             lambda t, a=(size, weighted, *options): cross_entropy_backward_arguments(t, *a)))),
    Case("npu_softmax_cross_entropy_with_logits", soft_cross_entropy,
         lambda t: (t(40, 9), t(40, 9).softmax(-1))),
    Case("npu_softmax_cross_entropy_with_logits_backward", backward_of(soft_cross_entropy),
         lambda t: (t(40), t(40, 50), F.one_hot(TARGETS, 50).to(t(1).dtype))),
    Case("kl_div_backward", backward_of(kl_div), lambda t: (t(), t(8, 9), t(8, 9).abs())),
    Case("kl_div_backward", backward_of(kl_div),
         lambda t: (t(8, 9), t(8, 9), t(8, 9), 0, {"log_target": True})),
    Case("kl_div_target_backward", kl_div_target_backward,
         lambda t: (t(), t(8, 9), t(8, 9).abs(), 2)),
    Case("kl_div_target_backward", kl_div_target_backward,
         lambda t: (t(), t(8, 9), t(8, 9), {"log_target": True})),
    Case("l1_loss_backward", backward_of(torch.ops.aten.l1_loss),
         lambda t: (t(), t(8, 9).round(), t(9).round(), 1)),
    Case("npu_binary_cross_entropy_with_logits_backward",
         backward_of(torch.binary_cross_entropy_with_logits),
         lambda t: (t(), t(8, 9), t(8, 9).sigmoid(), t(9), t(9).abs(), 1)),
]
# fmt: on
