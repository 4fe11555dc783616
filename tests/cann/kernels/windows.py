"""Convolution and pooling, over the windows of an image."""

import itertools
import math

import numpy as np

from tests.cann.kernels.cube import factor
from tests.cann.registry import Int8, Int32, Out, kernel


class Windows:
    """Where each tap of a window lies in an image. The spatial dimensions come last."""

    def __init__(self, image, result, size, stride, padding, dilation=(1,)):
        self.image, self.result = image, result
        size, self.stride, self.padding, self.dilation = (
            list(given) * (len(image) // len(given))
            for given in (size, stride or size, padding, dilation)
        )
        self.taps = list(itertools.product(*map(range, size)))
        reach = zip(result, self.stride, size, self.dilation, image, self.padding, strict=True)
        self.after = [max((r - 1) * s + (k - 1) * d + 1 - i - p, 0) for r, s, k, d, i, p in reach]

    def _slices(self, tap):
        steps = zip(tap, self.dilation, self.result, self.stride, strict=True)
        return (..., *(slice(t * d, t * d + (r - 1) * s + 1, s) for t, d, r, s in steps))

    def _padded(self, image, fill):
        widths = [(0, 0)] * (image.ndim - len(self.image))
        widths += zip(self.padding, self.after, strict=True)
        return np.pad(image, widths, constant_values=fill)

    def gather(self, image, fill=0):
        """Return [tap, ..., *result]."""
        padded = self._padded(image, fill)
        return np.stack([padded[self._slices(tap)] for tap in self.taps])

    def scatter(self, taps):
        """Add [tap, ..., *result] up into an image."""
        leading = taps.shape[1 : taps.ndim - len(self.result)]
        padded = self._padded(np.zeros((*leading, *self.image), np.float32), 0)
        for tap, values in zip(self.taps, taps, strict=True):
            padded[self._slices(tap)] += values
        return padded[
            (..., *(slice(p, p + i) for p, i in zip(self.padding, self.image, strict=True)))
        ]


class _Convolution:
    """A convolution's three products. A transposed one swaps the image and the result."""

    def __init__(self, image, result, weight, stride, padding, dilation, groups):
        self.windows = Windows(image[2:], result[2:], weight.shape[2:], stride, padding, dilation)
        self.image, self.result, self.groups = image, result, groups
        self.filters = weight.reshape(groups, len(weight) // groups, -1)

    def _columns(self, image):
        taps = np.moveaxis(self.windows.gather(image), 0, 2)
        return taps.reshape(len(image), self.groups, -1, math.prod(self.result[2:]))

    def _rows(self, result):
        return result.reshape(len(result), self.groups, -1, math.prod(self.result[2:]))

    def forward(self, image):
        return (self.filters @ self._columns(image)).reshape(self.result)

    def backward(self, result):
        columns = self.filters.swapaxes(1, 2) @ self._rows(result)
        taps = columns.reshape(*self.image[:2], -1, *self.result[2:])
        return self.windows.scatter(np.moveaxis(taps, 2, 0))

    def of_weight(self, image, result):
        return (self._rows(result) @ self._columns(image).swapaxes(2, 3)).sum(0)


@kernel
def aclnnConvolution(
    x, weight, bias, stride, padding, dilation, transposed: bool, output_padding, groups: int,
    out: Out, cube_math_type: Int8,
):  # fmt: skip
    x, weight = factor(x, cube_math_type), factor(weight, cube_math_type)
    shapes = (out.shape, x.shape) if transposed else (x.shape, out.shape)
    convolution = _Convolution(*shapes, weight, stride, padding, dilation, groups)
    result = convolution.backward(x) if transposed else convolution.forward(x)
    return result if bias is None else result + bias.reshape(-1, *[1] * (x.ndim - 2))


@kernel
def aclnnConvolutionBackward(
    grad, x, weight, bias_sizes, stride, padding, dilation, transposed: bool, output_padding,
    groups: Int32, mask, cube_math_type: Int8, dx: Out, dweight: Out, dbias: Out,
):  # fmt: skip
    of_bias = grad.sum((0, *range(2, x.ndim)))
    grad, x, weight = (factor(values, cube_math_type) for values in (grad, x, weight))
    image, result = (grad, x) if transposed else (x, grad)
    convolution = _Convolution(image.shape, result.shape, weight, stride, padding, dilation, groups)
    of_input = convolution.forward if transposed else convolution.backward
    return (
        of_input(grad) if mask[0] else None,
        convolution.of_weight(image, result) if mask[1] else None,
        of_bias if mask[2] else None,
    )


def _max_pool(x, out, *window):
    """Return the maxima, and the index of each in its plane."""
    windows = Windows(x.shape[-2:], out.shape[-2:], *window)
    taps = windows.gather(x, -np.inf)
    places = np.arange(math.prod(x.shape[-2:])).reshape(x.shape[-2:])
    places = windows.gather(np.broadcast_to(places, x.shape), -1)
    return taps.max(0), np.take_along_axis(places, taps.argmax(0)[None], 0)[0]


@kernel
def aclnnMaxPool2dWithIndices(x, size, stride, pad, dilation, ceil: bool, out: Out, indices: Out):
    return _max_pool(x, out, size, stride, pad, dilation)


@kernel
def aclnnMaxPool2dWithIndicesBackward(
    grad, x, indices, size, stride, pad, dilation, ceil: bool, dx: Out
):
    planes = np.zeros((math.prod(x.shape[:-2]), math.prod(x.shape[-2:])), np.float32)
    rows = np.arange(len(planes))[:, None]
    np.add.at(planes, (rows, indices.reshape(len(planes), -1)), grad.reshape(len(planes), -1))
    return planes


@kernel
def aclnnMaxPool2dWithMask(x, size, stride, pad, dilation, ceil: bool, out: Out, mask: Out):
    """The manual gives the mask's shape, and not its layout. This one has a bit for each tap."""
    taps = Windows(x.shape[-2:], out.shape[-2:], size, stride, pad, dilation).gather(x, -np.inf)
    first = taps.argmax(0).reshape(*x.shape[:-2], 1, -1) == np.arange(len(taps))[:, None]
    bits = np.packbits(first, -1, bitorder="little").view(np.int8)
    result = mask.read()
    result[..., : bits.shape[-1]] = bits
    return taps.max(0), result


@kernel
def aclnnMaxPool2dWithMaskBackward(grad, x, mask, size, stride, pad, dilation, ceil: bool, dx: Out):
    count = math.prod(grad.shape[-2:])
    first = np.unpackbits(mask.view(np.uint8), -1, count, bitorder="little")
    first = np.moveaxis(first, -2, 0).reshape(-1, *grad.shape)
    windows = Windows(x.shape[-2:], grad.shape[-2:], size, stride, pad, dilation)
    return windows.scatter(np.where(first, grad, 0))


def _divisors(windows, with_padding, override):
    if override:
        return override
    ones = np.ones(windows.image, np.float32)
    if not with_padding:
        return windows.gather(ones).sum(0)
    ones = np.pad(ones, [(pad, pad) for pad in windows.padding], constant_values=1)
    size = [last + 1 for last in windows.taps[-1]]
    return Windows(ones.shape, windows.result, size, windows.stride, [0]).gather(ones).sum(0)


@kernel
def aclnnAvgPool2d(
    x, size, stride, pad, ceil: bool, with_padding: bool, override: int, cube: Int8, out: Out
):
    windows = Windows(x.shape[-2:], out.shape[-2:], size, stride, pad)
    return windows.gather(x).sum(0) / _divisors(windows, with_padding, override)


@kernel
def aclnnAvgPool2dBackward(
    grad, x, size, stride, pad, ceil: bool, with_padding: bool, override: int, cube: Int8, dx: Out
):
    windows = Windows(x.shape[-2:], grad.shape[-2:], size, stride, pad)
    shares = grad / _divisors(windows, with_padding, override)
    return windows.scatter(np.broadcast_to(shares, (len(windows.taps), *shares.shape)))


def _averaging(length, count):
    """Return the matrix that averages `length` elements into `count` overlapping ranges."""
    at, index = np.arange(length), np.arange(count)[:, None]
    inside = (at >= index * length // count) & (at < -(-(index + 1) * length // count))
    return (inside / inside.sum(1, keepdims=True)).astype(np.float32)


@kernel
def aclnnAdaptiveAvgPool2d(x, size, out: Out):
    rows, columns = map(_averaging, x.shape[-2:], out.shape[-2:])
    return rows @ x @ columns.T


@kernel
def aclnnAdaptiveAvgPool2dBackward(grad, x, dx: Out):
    rows, columns = map(_averaging, x.shape[-2:], grad.shape[-2:])
    return rows.T @ grad @ columns
