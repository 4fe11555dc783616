"""Gated activations, and those that only torch_npu's own operators reach."""

import numpy as np

from tests.cann.kernels.elementwise import gelu, gelu_slope
from tests.cann.registry import Out, aclop, kernel
from tests.cann.tensors import chip, rounded

_FAST_GELU_SCALE = 1.702
_MASKED_SCORE = -10000
# Before the 950, the gated kernels take the erf GELU as x * sigmoid(x * this polynomial of x * x).
_GELU_FIT = np.float32([
    3.512339572e-9, -2.64526617e-7, 7.929488134e-6, -1.10612384e-4, -6.518995814e-5,
    7.266616915e-2, 1.595769883,
])  # fmt: skip
_GELU_FIT_END = 5.75


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@kernel
def aclnnSwiGlu(x, dim: int, out: Out):
    gate, linear = np.split(x, 2, dim)
    return gate / (1 + np.exp(-gate)) * linear


@kernel
def aclnnSwiGluGrad(dy, x, dim: int, out: Out):
    gate, linear = np.split(x, 2, dim)
    return np.concatenate([dy * linear * swish_slope(gate), dy * gate * sigmoid(gate)], dim)


def swish_slope(x):
    share = sigmoid(x)
    return share + x * share * (1 - share)


@aclop
def Swish(x, *, scale):
    return x * sigmoid(x * scale)


@aclop
def SwishGrad(grad, x, y):
    return grad * swish_slope(x)


@kernel
def aclnnFastGelu(self, out: Out):
    return Swish(self, scale=_FAST_GELU_SCALE)


@kernel
def aclnnFastGeluBackward(grad, self, grad_input: Out):
    return grad * swish_slope(self * _FAST_GELU_SCALE)


# torch_npu 2.7 has no other way to them.
@aclop
def FastGelu(x):
    return aclnnFastGelu(x, None)


@aclop
def FastGeluGrad(grad, x):
    return aclnnFastGeluBackward(grad, x, None)


@aclop
def Mish(x):
    return x * np.tanh(np.logaddexp(x, 0))


@aclop
def MishGrad(grad, x):
    share = np.tanh(np.logaddexp(x, 0))
    return grad * (share + x * (1 - share * share) * sigmoid(x))


def _gate_gelu(x, tanh):
    if tanh:
        return x / (1 + np.exp(-1.5957691216 * (x + 0.044715 * x * x * x)))
    if chip.is_950:
        return gelu(x, tanh=False)
    capped = np.minimum(x, _GELU_FIT_END)
    return x / (1 + np.exp(-capped * np.polyval(_GELU_FIT, capped * capped)))


def _float16_rounded(values, out):
    """Several kernels work in float16 itself, though they widen bfloat16."""
    return rounded(values, "float16") if out.dtype == "float16" else values


@kernel
def aclnnGeluMul(x, approximate: str, out: Out):
    gate, linear = np.split(x, 2, -1)
    return _gate_gelu(gate, approximate == "tanh") * linear


@kernel
def aclnnGeGluV3(x, dim: int, approximate: int, activates_left: bool, out: Out, activated: Out):
    gate, linear = np.split(x, 2, dim)[:: 1 if activates_left else -1]
    gate = _float16_rounded(_gate_gelu(gate, approximate == 1), out)
    return gate * linear, gate


@kernel
def aclnnGeGluV3Backward(
    grad, x, activated, dim: int, approximate: int, activates_left: bool, out: Out
):
    order = 1 if activates_left else -1
    gate, linear = np.split(x, 2, dim)[::order]
    dgate = _float16_rounded(grad * linear, out) * gelu_slope(gate, approximate == 1)
    return np.concatenate([dgate, grad * activated][::order], dim)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@kernel
def aclnnScaledMaskedSoftmax(x, mask, scale: float, fixed_triangle: bool, y: Out):
    if fixed_triangle:
        raise NotImplementedError("the manual allows no fixed triangle")
    scaled = _float16_rounded(x * _float16_rounded(scale, y), y)
    return softmax(np.where(mask, np.float32(_MASKED_SCORE), scaled))


@kernel
def aclnnScaledMaskedSoftmaxBackward(grad, y, mask, scale: float, fixed_triangle: bool, out: Out):
    if fixed_triangle:
        raise NotImplementedError("the manual allows no fixed triangle")
    return np.where(mask, 0, (grad - (grad * y).sum(-1, keepdims=True)) * y * scale)


@aclop
def ScaledMaskedSoftmax(x, mask, *, scale, fixed_triu_mask, outputs):
    return aclnnScaledMaskedSoftmax(x, mask, scale, fixed_triu_mask, *outputs)


@aclop
def ScaledMaskedSoftmaxGrad(grad, y, mask, *, scale, fixed_triu_mask):
    return aclnnScaledMaskedSoftmaxBackward(grad, y, mask, scale, fixed_triu_mask, None)
