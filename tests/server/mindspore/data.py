"""What the models and their ports have in common."""

import numpy as np

_random = np.random.default_rng(0)
BATCHES = {
    "Perceptron": (
        _random.normal(size=(4, 6)).astype("f"),
        _random.normal(size=(4, 2)).astype("f"),
    ),
    "Transformer": (_random.integers(11, size=(4, 6)), _random.integers(11, size=24, dtype="i")),
    "Convolutional": (
        _random.normal(size=(8, 3, 8, 8)).astype("f"),
        _random.integers(5, size=8, dtype="i"),
    ),
}
CHANGED = {
    "Perceptron": "backbone.blocks.1.up.weight",
    "Transformer": "layers.1.norm.gamma",
    "Convolutional": "features.4.weight",
}


def weight(number, shape, changed=False):
    values = np.random.default_rng(number).uniform(-0.6, 0.6, shape).astype("f")
    values.flat[1] += 0.01 * changed
    return values
