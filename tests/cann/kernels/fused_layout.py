"""Operators of torch_npu's own that move, repeat or drop elements."""

import numpy as np

from tests.cann.kernels.random import kept
from tests.cann.registry import Out, aclop, kernel


@aclop
def ConfusionTransposeD(x, *, perm, shape, transpose_first):
    return x.transpose(perm).reshape(shape) if transpose_first else x.reshape(shape).transpose(perm)


@kernel
def aclnnConfusionTranspose(x, perm, shape, transpose_first: bool, out: Out):
    return ConfusionTransposeD(x, perm=perm, shape=shape, transpose_first=transpose_first)


@aclop
def Transpose(x, perm):
    return x.transpose(perm)


@aclop
def SortV2(x, *, axis, descending):
    return -np.sort(-x, axis) if descending else np.sort(x, axis)


@aclop
def DropOutDoMask(x, mask, keep):
    """The wrapper gives the share that is kept in the dtype of `x`."""
    return np.where(kept(mask, x.shape), x / keep, 0)


@kernel
def aclnnRepeatInterleave(x, repeats, size: int, out: Out):
    return np.repeat(x, repeats)


@kernel
def aclnnRepeatInterleaveInt(x, repeats: int, size: int, out: Out):
    return np.repeat(x, repeats)


@kernel
def aclnnRepeatInterleaveWithDim(x, repeats, dim: int, size: int, out: Out):
    return np.repeat(x, repeats, dim)


@kernel
def aclnnRepeatInterleaveIntWithDim(x, repeats: int, dim: int, size: int, out: Out):
    return np.repeat(x, repeats, dim)


@kernel
def aclnnRepeatInterleaveGrad(grad, repeats, axis: int, out: Out):
    runs = np.split(grad, np.cumsum(repeats)[:-1], axis)
    return np.stack([run.sum(axis) for run in runs], axis)


@aclop
def Cast(x, *, dst_type):
    return x
