"""Kernels over lists of tensors, and the overflow flag that the gradient scaler reads."""

import operator

import numpy as np

from tests.cann.kernels.elementwise import add, divide, lerp, subtract
from tests.cann.kernels.reductions import norm
from tests.cann.registry import Handle, Out, Ref, aclop, kernel, register
from tests.cann.tensors import chip


def _each(formula):
    def run(*arguments):
        *operands, out = arguments
        return [
            formula(*(value[slot] if isinstance(value, list) else value for value in operands))
            for slot in range(len(out))
        ]

    return run


def _with_scalars(formula):
    """These take their numbers as one tensor."""
    return lambda *arguments: _each(formula)(*arguments[:3], list(arguments[3]), arguments[4])


def _addcmul(x, y, z, value):
    return x + value * y * z


def _addcdiv(x, y, z, value):
    return x + value * y / z


# A kernel's name without `aclnnForeach`, how many handles come before `out`, and what it computes.
_FORMULAS = [
    ("AddList AddListV2", 3, _each(add)),
    ("SubList SubListV2", 3, _each(subtract)),
    ("AddScalar AddScalarV2 AddScalarList", 2, _each(add)),
    ("SubScalar SubScalarV2 SubScalarList", 2, _each(subtract)),
    ("MulList MulScalar MulScalarV2 MulScalarList", 2, _each(operator.mul)),
    ("DivList DivScalar DivScalarV2 DivScalarList", 2, _each(divide)),
    ("AddcmulScalar AddcmulScalarV2", 4, _each(_addcmul)),
    ("AddcdivScalar AddcdivScalarV2", 4, _each(_addcdiv)),
    ("AddcmulScalarList", 4, _with_scalars(_addcmul)),
    ("AddcdivScalarList", 4, _with_scalars(_addcdiv)),
    ("LerpList LerpScalar", 3, _each(lerp)),
    ("Norm", 2, _each(norm)),
    ("Sqrt", 1, _each(np.sqrt)),
    ("Neg", 1, _each(np.negative)),
    ("Copy", 1, _each(np.asarray)),
    ("ZeroInplace", 0, _each(lambda: 0)),
]
for _names, _count, _formula in _FORMULAS:
    for _name in _names.split():
        register(f"aclnnForeach{_name}", [*[Handle] * _count, Out], _formula)


@kernel
def aclnnForeachNonFiniteCheckAndUnscale(grads: Ref, found_inf: Out, inverse_scale):
    finite = all(np.isfinite(grad).all() for grad in grads)
    return [grad * inverse_scale.ravel()[0] for grad in grads], None if finite else 1


@kernel
def aclnnAmpUpdateScale(
    scale, tracker, found_inf, growth: float, backoff: float, interval: int,
    new_scale: Out, new_tracker: Out,
):  # fmt: skip
    if found_inf.any():
        return scale * backoff, 0
    if tracker.item() + 1 != interval:
        return scale, tracker + 1
    return np.where(np.isfinite(scale * growth), scale * growth, scale), 0


@aclop
def NPUAllocFloatStatus():
    return 0


@aclop
def NPUGetFloatStatusV2():
    return [chip.overflowed, *[0] * 7]


@aclop
def NPUClearFloatStatusV2():
    chip.overflowed = False


@aclop
def NPUGetFloatStatus(status: Ref):
    """The first 910's form, which writes into its input."""
    return NPUGetFloatStatusV2(), None


@aclop
def NPUClearFloatStatus(status):
    NPUClearFloatStatusV2()
