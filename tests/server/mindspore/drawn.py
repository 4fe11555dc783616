"""The arguments of the cases: tensors that are drawn when a case is run, and dtypes."""

from typing import NamedTuple

import numpy as np


class T:
    """A tensor, drawn anew for each dtype. With `dtype` given it is the same for all."""

    def __init__(self, *shape, low=-2.0, high=2.0, dtype=None, values=None, parameter=False):
        self.shape, self.low, self.high, self.dtype = shape, low, high, dtype
        self.values, self.parameter = values, parameter

    def drawn(self, random, dtype):
        if self.values is not None:
            return np.array(self.values, self.dtype or dtype)
        values = random.uniform(self.low, self.high, self.shape)
        if self.dtype == "bool":
            return np.array(values > 0)
        return np.array(np.floor(values) if self.dtype else values).astype(self.dtype or dtype)


class Dtype(NamedTuple):
    name: str


def positive(*shape, **options):
    return T(*shape, low=0.2, high=3.0, **options)


def fraction(*shape):
    return T(*shape, low=0.05, high=0.95)


def below(limit, *shape, dtype="int32"):
    return T(*shape, low=0, high=limit, dtype=dtype)


def state(*shape):
    return positive(*shape, parameter=True)


def scalar(value):
    return T(values=value)
