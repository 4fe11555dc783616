"""Random numbers and dropout. The numbers follow from the seed and offset, but are not CANN's."""

import numpy as np

from tests.cann.registry import Dtype, Float32, Out, kernel


def generator(seed, offset):
    return np.random.default_rng([seed % 2**64, offset % 2**64])


def kept(mask, shape):
    """Unpack a dropout mask, in which a set bit keeps an element."""
    count = int(np.prod(shape))
    return np.unpackbits(mask.view(np.uint8).ravel(), count=count, bitorder="little").reshape(shape)


@kernel
def aclnnInplaceNormal(self: Out, mean: Float32, std: Float32, seed: int, offset: int):
    return generator(seed, offset).normal(mean, std, self.shape)


@kernel
def aclnnInplaceUniform(self: Out, low: float, high: float, seed: int, offset: int):
    return generator(seed, offset).uniform(low, high, self.shape)


@kernel
def aclnnInplaceRandom(self: Out, low: int, high: int, seed: int, offset: int):
    return generator(seed, offset).integers(low, high, self.shape)


@kernel
def aclnnInplaceBernoulli(self: Out, probability, seed: int, offset: int):
    return generator(seed, offset).random(self.shape) < probability


@kernel
def aclnnRandperm(count: int, seed: int, offset: int, out: Out):
    return generator(seed, offset).permutation(count)


@kernel
def aclnnDropoutGenMask(shape, probability: float, seed: int, offset: int, out: Out):
    keeps = generator(seed, offset).random(out.size * 8) >= probability
    return np.packbits(keeps, bitorder="little")


@kernel
def aclnnDropoutGenMaskV2(shape, probability: float, seed: int, offset: int, _: Dtype, out: Out):
    return aclnnDropoutGenMask(shape, probability, seed, offset, out)


@kernel
def aclnnDropoutDoMask(self, mask, probability: float, out: Out):
    if probability in (0, 1):
        return self if probability == 0 else 0
    return np.where(kept(mask, self.shape), self * (1 / (1 - probability)), 0)


@kernel
def aclnnDropoutV3(x, noise_shape, probability: float, seed: int, offset: int, out: Out, mask: Out):
    bits = aclnnDropoutGenMask(x.shape, probability, seed, offset, mask)
    return aclnnDropoutDoMask(x, bits, probability, out), bits
