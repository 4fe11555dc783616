"""Arithmetic, comparisons and activations, element by element."""

import math
import operator

import numpy as np

from tests.cann.registry import ACLOPS, Handle, Int32, Out, Ref, in_place, kernel, register
from tests.cann.tensors import Tensor, rounded

_erf = np.vectorize(math.erf, otypes=[np.float64])
_ROOT_OF_2_OVER_PI, _CUBIC = math.sqrt(2 / math.pi), 0.044715


def floating(x):
    """Integers are promoted to float32, where NumPy would take float64."""
    return x.astype(np.float32) if isinstance(x, np.ndarray) and x.dtype.kind in "biu" else x


def erf(x):
    return _erf(x).astype(np.float32)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x, tanh):
    if tanh:  # The manual's (1 + tanh(u)) / 2 is the sigmoid of 2u.
        return x * sigmoid(2 * _ROOT_OF_2_OVER_PI * (x + _CUBIC * x * x * x))
    return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))


def gelu_slope(x, tanh):
    if not tanh:
        density = np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
        return 0.5 * (1 + erf(x * math.sqrt(0.5))) + x * density
    gate = sigmoid(2 * _ROOT_OF_2_OVER_PI * (x + _CUBIC * x * x * x))
    return gate + x * gate * (1 - gate) * 2 * _ROOT_OF_2_OVER_PI * (1 + 3 * _CUBIC * x * x)


def add(x, y, alpha=1):
    return x + (y if alpha == 1 else alpha * y)


def subtract(x, y, alpha=1):
    return x - (y if alpha == 1 else alpha * y)


def divide(x, y):
    return np.divide(floating(x), floating(y))


def lerp(start, end, weight):
    return start + weight * (end - start)


def _clamp(x, low, high):
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _inexact(function):
    return lambda x: function(floating(x))


# A kernel's name without `aclnn`, how many handles come before `out`, and what it computes.
_FORMULAS = [
    ("Add Adds AddV3", 3, add),
    ("Sub Subs", 3, subtract),
    ("Rsub Rsubs", 3, lambda x, y, alpha: subtract(y, x, alpha)),
    ("Mul Muls", 2, operator.mul),
    ("Div Divs", 2, divide),
    ("FloorDivide FloorDivides", 2, np.floor_divide),
    ("RemainderTensorScalar RemainderTensorTensor", 2, np.remainder),
    ("FmodScalar FmodTensor", 2, np.fmod),
    ("PowTensorScalar PowScalarTensor PowTensorTensor", 2, np.power),
    ("Maximum ClampMin ClampMinTensor", 2, np.maximum),
    ("Minimum ClampMax ClampMaxTensor", 2, np.minimum),
    ("Clamp ClampTensor Hardtanh", 3, _clamp),
    ("Addcmul", 4, lambda x, y, z, value: x + value * y * z),
    ("Addcdiv", 4, lambda x, y, z, value: x + value * y / z),
    ("Lerp Lerps", 3, lerp),
    ("SWhere", 3, np.where),
    ("LogicalAnd", 2, np.logical_and),
    ("LogicalOr", 2, np.logical_or),
    ("LogicalNot", 1, np.logical_not),
    ("BitwiseAndTensor BitwiseAndScalar", 2, operator.and_),
    ("BitwiseOrTensor BitwiseOrScalar", 2, operator.or_),
    ("BitwiseXorTensor BitwiseXorScalar", 2, operator.xor),
    ("BitwiseNot", 1, np.invert),
    ("IsFinite", 1, np.isfinite),
    ("IsInf", 1, np.isinf),
    ("IsNegInf", 1, np.isneginf),
    ("IsPosInf", 1, np.isposinf),
    ("Neg", 1, np.negative),
    ("Abs", 1, np.abs),
    ("Sign", 1, np.sign),
    ("Floor", 1, np.floor),
    ("Ceil", 1, np.ceil),
    ("Round", 1, np.rint),
    ("Trunc", 1, np.trunc),
    *(
        (name, 1, _inexact(getattr(np, name.lower())))
        for name in ("Exp", "Expm1", "Log", "Log2", "Log10", "Log1p", "Sqrt", "Sin", "Cos", "Tanh")
    ),
    ("Reciprocal", 1, lambda x: 1 / floating(x)),
    ("Rsqrt", 1, lambda x: 1 / np.sqrt(floating(x))),
    ("Erf", 1, erf),
    ("Sigmoid", 1, _inexact(sigmoid)),
    ("Relu", 1, lambda x: np.maximum(x, 0)),
    ("LeakyRelu", 2, lambda x, slope: np.where(x > 0, x, x * slope)),
    ("Silu", 1, lambda x: x * sigmoid(x)),
    ("Gelu", 1, lambda x: gelu(x, tanh=True)),
    ("LogSigmoid", 1, lambda x: -np.logaddexp(0, -x)),
    ("ThresholdBackward", 3, lambda grad, x, threshold: np.where(x <= threshold, 0, grad)),
    ("HardtanhBackward", 4, lambda grad, x, low, high: np.where((x > low) & (x < high), grad, 0)),
    ("SigmoidBackward", 2, lambda grad, y: grad * y * (1 - y)),
    ("TanhBackward", 2, lambda grad, y: grad * (1 - y * y)),
    ("SiluBackward", 2, lambda grad, x: grad * sigmoid(x) * (1 + x * (1 - sigmoid(x)))),
    ("GeluBackward", 2, lambda grad, x: grad * gelu_slope(x, tanh=True)),
    ("LogSigmoidBackward", 3, lambda grad, x, buffer: grad * sigmoid(-x)),
]
for _names, _count, _formula in _FORMULAS:
    for _name in _names.split():
        register(f"aclnn{_name}", [*[Handle] * _count, Out], lambda *a, f=_formula: f(*a[:-1]))
        register(f"aclnnInplace{_name}", [Ref, *[Handle] * (_count - 1)], _formula)
# torch_npu gives a tensor in a private format to these.
ACLOPS.update(Sin=np.sin, Cos=np.cos, Mul=operator.mul, Muls=lambda x, value: x * value)


def _comparison(compare):
    def run(x, other, out):
        """A number is converted to a floating tensor's dtype."""
        if not isinstance(other, np.ndarray) and x.dtype in ("float16", "bfloat16"):
            other = rounded(other, x.dtype)
        return compare(x.read(), other)

    return run


for _name in ("Eq", "Ne", "Lt", "Le", "Gt", "Ge"):
    for _form in ("Scalar", "Tensor"):
        _compare = getattr(operator, _name.lower())
        register(f"aclnn{_name}{_form}", [Tensor, Handle, Out], _comparison(_compare))


@in_place
def aclnnDivMod(self, other, mode: Int32, out: Out):
    if mode == 2:
        return np.floor_divide(self, other)
    return np.trunc(divide(self, other)) if mode else divide(self, other)


@in_place
def aclnnDivMods(self, other, mode: Int32, out: Out):
    return aclnnDivMod(self, other, mode, out)


@kernel
def aclnnGeluV2(x, approximate: int, y: Out):
    return gelu(x, tanh=approximate == 1)


@kernel
def aclnnGeluBackwardV2(grad, self, approximate: str, grad_input: Out):
    return grad * gelu_slope(self, tanh=approximate == "tanh")


@kernel
def aclnnLogSigmoidForward(self, out: Out, buffer: Out):
    return -np.logaddexp(0, -self), None


@kernel
def aclnnIsClose(self, other, rtol: float, atol: float, equal_nan: bool, out: Out):
    return np.isclose(self, other, rtol, atol, equal_nan)
