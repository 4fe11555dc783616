"""The aclop convolutions, which torch_npu 2.7 runs by default, since it allows private formats.

Strides and dilations are given for all of NCHW, and pads as top, bottom, left and right.
"""

from tests.cann.kernels.windows import _Convolution
from tests.cann.registry import aclop


def _convolution(image, result, weight, strides, pads, dilations, groups, data_format):
    assert data_format == "NCHW"
    return _Convolution(image, result, weight, strides[2:], pads[::2], dilations[2:], groups)


@aclop
def Conv2D(x, weight, bias=None, *, outputs, **window):
    result = _convolution(x.shape, outputs[0].shape, weight, **window).forward(x)
    return result if bias is None else result + bias.reshape(-1, 1, 1)


@aclop
def Conv2DBackpropInput(input_size, weight, grad, *, outputs, **window):
    return _convolution(outputs[0].shape, grad.shape, weight, **window).backward(grad)


@aclop
def Conv2DBackpropFilter(x, filter_size, grad, *, outputs, **window):
    return _convolution(x.shape, grad.shape, outputs[0].read(), **window).of_weight(x, grad)


@aclop
def ReduceSum(x, axes, *, keep_dims):
    """It gives the gradient of a convolution's bias."""
    return x.sum(tuple(axes.ravel()), keepdims=bool(keep_dims))
