"""The formats of 8 bits and fewer that NumPy lacks: the number for each pattern of bits."""

import numpy as np


def _float(exponent_bits, fraction_bits, bias):
    exponent, fraction = np.divmod(
        np.arange(1 << exponent_bits + fraction_bits), 1 << fraction_bits
    )
    sizes = (fraction / (1 << fraction_bits) + (exponent > 0)) * 2.0 ** (exponent.clip(1) - bias)
    return np.concatenate([sizes, -sizes])


def _with(numbers, special):
    for pattern, number in special.items():
        numbers[pattern], numbers[pattern + 128] = number, -number
    return numbers


def _hifloat8():
    """Each prefix has its exponents, the positive ones first, and its width of fraction."""
    ranges = [([0], 3), ([1, -1], 3), ([2, 3, -2, -3], 3)]
    ranges += [([*range(4, 8), *range(-4, -8, -1)], 2), ([*range(8, 16), *range(-8, -16, -1)], 1)]
    sizes = [0, *(2.0 ** np.arange(-22, -15))]
    for exponents, bits in ranges:
        sizes += [2.0**e * (1 + f / 2**bits) for e in exponents for f in range(1 << bits)]
    numbers = _with(np.concatenate([sizes, np.negative(sizes)]), {111: np.inf})
    numbers[128] = np.nan
    return numbers


NUMBERS = {
    "int4": np.roll(np.arange(-8.0, 8), 8),
    "float4_e2m1": _float(2, 1, 1),
    "float4_e1m2": _float(1, 2, 1),
    "float8_e4m3fn": _with(_float(4, 3, 7), {127: np.nan}),
    "float8_e5m2": _with(_float(5, 2, 15), {124: np.inf, 125: np.nan, 126: np.nan, 127: np.nan}),
    "hifloat8": _hifloat8(),
    "e8m0": np.append(2.0 ** np.arange(-127, 128), np.nan),
}


def is_4_bit(dtype):
    return len(NUMBERS.get(dtype, ())) == 16


def largest(dtype):
    if dtype not in NUMBERS:
        return np.float32(np.iinfo(dtype).max)
    return np.float32(NUMBERS[dtype][np.isfinite(NUMBERS[dtype])].max())


def patterns(values, dtype):
    """Round to the nearest, at a tie to the even pattern. It saturates, and a NaN gives 0."""
    finite = np.flatnonzero(np.isfinite(NUMBERS[dtype]))
    order = finite[np.unique(NUMBERS[dtype][finite], return_index=True)[1]]
    numbers, values = NUMBERS[dtype][order], np.nan_to_num(np.asarray(values, np.float64))
    middles = (numbers[1:] + numbers[:-1]) / 2
    lower, upper = (order[np.searchsorted(middles, values, side)] for side in ("left", "right"))
    return np.where(lower % 2 == 0, lower, upper).astype(np.uint8)


def split(data):
    """Return the groups of 4 bits along the last axis, the lowest first."""
    data = np.ascontiguousarray(data).view(np.uint8)
    return np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], -1)


def joined(halves):
    return np.ascontiguousarray(halves[..., ::2] | halves[..., 1::2] << 4)
