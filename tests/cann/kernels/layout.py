"""Kernels that fill, copy, cast, join and index."""

import numpy as np

from tests.cann.registry import Dtype, Int32, Out, Ref, Resized, aclop, in_place, kernel


@kernel
def aclnnInplaceCopy(self: Out, src):
    return np.broadcast_to(src, self.shape) if src.size != self.size else src


@kernel
def aclnnCast(self, dtype: Dtype, out: Out):
    return self


@aclop
def Identity(x, outputs):
    """torch_npu changes a format with it. Where the output is a view, all its storage is meant."""
    outputs[0].shape, outputs[0].strides = x.shape, [step // x.itemsize for step in x.strides]
    return x


@aclop
def Slice(x, starts, sizes):
    return x[tuple(slice(at, at + size) for at, size in zip(starts, sizes, strict=True))]


def _strided(storage, shape, strides, offset):
    steps = [int(step) * storage.itemsize for step in strides]
    return np.lib.stride_tricks.as_strided(storage.reshape(-1)[int(offset.item()) :], shape, steps)


@aclop
def AsStrided(x, shape, strides, offset):
    return _strided(x, shape, strides, offset)


@aclop
def ViewCopy(target, shape, strides, offset, source, *source_layout, outputs):
    _strided(target, shape, strides, offset)[...] = _strided(source, *source_layout)
    return Identity(target, outputs)


@kernel
def aclnnInplaceZero(self: Out):
    return 0


@kernel
def aclnnInplaceOne(self: Out):
    return 1


@kernel
def aclnnInplaceFillScalar(self: Out, value):
    return value


@kernel
def aclnnInplaceFillTensor(self: Out, value):
    return value


@kernel
def aclnnInplaceMaskedFillScalar(self: Ref, mask, value):
    return np.where(mask, np.asarray(value).astype(self.dtype), self)


@kernel
def aclnnInplaceMaskedFillTensor(self: Ref, mask, value):
    return aclnnInplaceMaskedFillScalar(self, mask, value)


@kernel
def aclnnArange(start, end, step, out: Out):
    return start + step * np.arange(out.size)


@kernel
def aclnnLinspace(start, end, steps: int, out: Out):
    return np.linspace(start, end, steps)


@kernel
def aclnnEye(n: int, m: int, out: Out):
    return np.eye(n, m)


@kernel
def aclnnCat(tensors, dim: int, out: Out):
    return np.concatenate([t for t in tensors if t.shape != (0,)], dim) if out.size else None


@kernel
def aclnnStack(tensors, dim: int, out: Out):
    return np.stack(tensors, dim)


@kernel
def aclnnFlip(self, dims, out: Out):
    return np.flip(self, tuple(dims))


@kernel
def aclnnRoll(x, shifts, dims, out: Out):
    return np.roll(x, shifts, dims or None)


@in_place
def aclnnTril(self, diagonal: int, out: Out):
    return np.tril(self, diagonal)


@in_place
def aclnnTriu(self, diagonal: int, out: Out):
    return np.triu(self, diagonal)


@kernel
def aclnnRepeat(self, repeats, out: Out):
    return np.tile(self, repeats)


@kernel
def aclnnConstantPadNd(self, pad, value, out: Out):
    pairs = [(0, 0)] * (self.ndim - len(pad) // 2) + [*zip(pad[::2], pad[1::2], strict=True)][::-1]
    padded = np.pad(self, np.maximum(pairs, 0), constant_values=value)
    return padded[tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in pairs)]


def _key(indices):
    """An empty tensor in the list stands for a whole dimension."""
    whole = [i is None or (i.shape == (0,) and i.dtype.kind == "f") for i in indices]
    if any(i is not None and i.size for i in indices):
        whole = [i is None or not i.size for i in indices]
    return tuple(slice(None) if skip else i for skip, i in zip(whole, indices, strict=True))


@kernel
def aclnnIndex(self, indices, out: Out):
    return self[_key(indices)]


@kernel
def aclnnIndexPutImpl(self: Ref, indices, values, accumulate: bool, unsafe: bool):
    if accumulate:
        np.add.at(self, _key(indices), values)
    else:
        self[_key(indices)] = values
    return self


@kernel
def aclnnIndexSelect(self, dim: int, index, out: Out):
    return self.take(index, dim)


@kernel
def aclnnGatherV2(self, dim: int, index, out: Out):
    return self.take(index, dim)


@kernel
def aclnnIndexAdd(self, dim: int, index, source, alpha, out: Out):
    np.add.at(self.swapaxes(0, dim), index, alpha * source.swapaxes(0, dim))
    return self


def _along(index, dim):
    key = list(np.indices(index.shape, sparse=True))
    key[dim] = index
    return tuple(key)


@kernel
def aclnnGather(self, dim: int, index, out: Out):
    return self[_along(index, dim)]


@in_place
def aclnnScatter(self, dim: int, index, src, reduce: int, out: Out):
    values = src[tuple(map(slice, index.shape))] if np.ndim(src) else src
    if reduce:
        (np.add if reduce == 1 else np.multiply).at(self, _along(index, dim), values)
    else:
        self[_along(index, dim)] = values
    return self


@in_place
def aclnnScatterValue(self, dim: int, index, value, reduce: int, out: Out):
    return aclnnScatter(self, dim, index, value, reduce, out)


@kernel
def aclnnScatterAdd(self, dim: int, index, src, out: Out):
    return aclnnScatter(self, dim, index, src, 1, out)


@kernel
def aclnnEmbedding(weight, indices, out: Out):
    return weight[indices]


@kernel
def aclnnEmbeddingDenseBackward(grad, indices, count: int, padding: int, by_count: bool, out: Out):
    sums, indices = np.zeros(out.shape, np.float32), indices.ravel()
    np.add.at(sums, indices, grad.reshape(len(indices), -1))
    if padding >= 0:
        sums[padding] = 0
    if by_count:
        sums /= np.maximum(np.bincount(indices, minlength=count), 1)[:, None]
    return sums


@kernel
def aclnnOneHot(self, classes: Int32, on, off, axis: int, out: Out):
    return np.moveaxis(np.where(self[..., None] == np.arange(classes), on, off), -1, axis)


@kernel
def aclnnNonzero(self, out: Out):
    return Resized(np.argwhere(self))


@kernel
def aclnnNonzeroV2(self, out: Out):
    return Resized(np.argwhere(self).T)


@kernel
def aclnnMaskedSelect(self, mask, out: Out):
    self, mask = np.broadcast_arrays(self, mask)
    return Resized(self[mask.astype(bool)])
