"""Matrix products, and the precision that the cube unit gives their factors."""

import numpy as np

from tests.cann.registry import Int8, Out, in_place, kernel
from tests.cann.tensors import chip, rounded, shortened

KEEP_DTYPE, ALLOW_FP32_DOWN_PRECISION, USE_FP16, USE_HF32 = range(4)


def factor(values, cube_math_type):
    """Return an operand as the cube unit takes it. HF32 changes no float16 or bfloat16."""
    if cube_math_type == KEEP_DTYPE:
        return values
    if cube_math_type == USE_FP16 or chip.name == "Ascend910A":  # That chip has no HF32.
        return rounded(values, "float16")
    return np.where(np.isfinite(values), shortened(values, 10 if chip.is_950 else 11), values)


def product(left, right, cube_math_type):
    return factor(left, cube_math_type) @ factor(right, cube_math_type)


@kernel
def aclnnMatmul(self, mat2, out: Out, cube_math_type: Int8):
    return product(self, mat2, cube_math_type)


@kernel
def aclnnMm(self, mat2, out: Out, cube_math_type: Int8):
    return product(self, mat2, cube_math_type)


@kernel
def aclnnBatchMatMul(self, mat2, out: Out, cube_math_type: Int8):
    return product(self, mat2, cube_math_type)


@kernel
def aclnnMv(self, vec, out: Out, cube_math_type: Int8):
    return product(self, vec, cube_math_type)


@kernel
def aclnnDot(self, tensor, out: Out):
    return self @ tensor


@in_place
def aclnnAddmm(self, mat1, mat2, beta, alpha, out: Out, cube_math_type: Int8):
    scaled = alpha * product(mat1, mat2, cube_math_type)
    return scaled + beta * self if beta else scaled


@in_place
def aclnnBaddbmm(self, batch1, batch2, beta, alpha, out: Out, cube_math_type: Int8):
    return aclnnAddmm(self, batch1, batch2, beta, alpha, out, cube_math_type)
