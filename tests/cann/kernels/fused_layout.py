"""Operators of torch_npu's own that only move elements."""

from tests.cann.registry import Out, aclop, kernel


@aclop
def ConfusionTransposeD(x, *, perm, shape, transpose_first):
    return x.transpose(perm).reshape(shape) if transpose_first else x.reshape(shape).transpose(perm)


@kernel
def aclnnConfusionTranspose(x, perm, shape, transpose_first: bool, out: Out):
    return ConfusionTransposeD(x, perm=perm, shape=shape, transpose_first=transpose_first)
