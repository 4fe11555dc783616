"""The numbers that `twin_pytorch.py` and `twin_mindspore.py` both start from."""

import numpy


def draw(shapes):
    """Return an array for each shape, and then an input and a target."""
    random = numpy.random.default_rng(7)
    shapes = [*shapes, (5, 3), (5, 4)]
    return [random.uniform(-0.7, 0.7, tuple(shape)).astype("float32") for shape in shapes]
