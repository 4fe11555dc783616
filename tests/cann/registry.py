"""The kernels by name, with the C signature of each.

An aclnn kernel has the name and the parameters of its manual's `GetWorkspaceSize` function:

    @kernel
    def aclnnRmsNorm(x, gamma, epsilon: float, y: Out, rstd: Out):
        inverse = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)
        return x * inverse * gamma, inverse

A parameter with no annotation is a handle. It arrives as an array (float32 for any narrower
floating dtype), a number, a list of those, or None. The kernel returns a value for each `Out` and
`Ref`, in their order, or None to leave one unwritten. It computes in float32, as the hardware does.

An operator of the older aclop interface takes its inputs by position and its attributes by
keyword. It returns its `Ref`s and then its outputs, whose `Tensor`s it gets if it has the keyword
`outputs`.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Callable
from typing import NamedTuple

from tests.cann.tensors import Tensor


class Out:
    """A tensor or list to be written. It arrives as a `Tensor`, for its shape and dtype."""


class Ref:
    """A tensor or list that is read and then written. It arrives as an array."""


class Int32:
    """C's `int`. Python's `int` stands for `int64_t`."""


class Int8:
    """C's `int8_t`."""


class Float32:
    """C's `float`. Python's `float` stands for `double`."""


class Dtype:
    """An `aclDataType`. It arrives as a name, such as "bfloat16"."""


class Resized(NamedTuple):
    """An output whose shape the kernel decides."""

    values: object


Handle = inspect.Parameter.empty
# Each annotation's C type, and its letter in `cann_prepare`. `Tensor` is an input left unread.
C_TYPES = {
    **dict.fromkeys((Handle, Tensor, Out, Ref), ("void*", "h")),
    int: ("int64_t", "l"), Int32: ("int", "i"), Int8: ("int8_t", "i"), Dtype: ("int", "i"),
    bool: ("bool", "b"), float: ("double", "d"), Float32: ("float", "d"), str: ("char*", "s"),
}  # fmt: skip


class Kernel(NamedTuple):
    parameters: tuple
    function: Callable


KERNELS = {}
ACLOPS = {}


def register(name, parameters, function):
    if name in KERNELS:
        raise ValueError(f"{name} is written twice")
    KERNELS[name] = Kernel(tuple(parameters), function)


def kernel(function):
    parameters = inspect.signature(function).parameters.values()
    register(function.__name__, [parameter.annotation for parameter in parameters], function)
    return function


def in_place(function):
    """Register a kernel, and also its `aclnnInplace` form, which writes the first argument."""
    kernel(function)
    _, *others = parameters = KERNELS[function.__name__].parameters
    at = parameters.index(Out)
    register(
        function.__name__.replace("aclnn", "aclnnInplace"),
        [Ref, *(other for other in others if other is not Out)],
        lambda *given: function(*given[:at], given[0], *given[at:]),
    )
    return function


def aclop(function):
    ACLOPS[function.__name__] = function
    return function


def load():
    """Import every module of `kernels`."""
    package = importlib.import_module("tests.cann.kernels")
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
