"""Comparisons of the older aclop interface."""

import numpy as np

from tests.cann.registry import aclop


@aclop
def TensorEqual(x, y):
    return np.array(np.array_equal(x, y))
