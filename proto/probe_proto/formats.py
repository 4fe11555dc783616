"""The one table of number formats, by the names that dtypes and precision flags have.

Each tool states its thresholds as multiples of a format's unit roundoff.
"""

from typing import NamedTuple


class NumberFormat(NamedTuple):
    """A floating format's precision and range. native/comparison.h reads the fields in order."""

    unit: float  # The unit roundoff: the largest relative error of rounding to nearest.
    smallest_normal: float
    largest: float
    floor: float  # The largest absolute error of an underflow.


def _format(fraction_bits: int, least_exponent: int, largest: float) -> NumberFormat:
    spacing, normal = 2.0**-fraction_bits, 2.0**least_exponent
    # Devices flush float32's subnormals to zero. Those of the narrow formats are in everyday use.
    floor = normal if least_exponent <= -126 else normal * spacing
    return NumberFormat(spacing / 2, normal, largest, floor)


FLOAT64 = _format(52, -1022, (2 - 2.0**-52) * 2.0**1023)
FLOAT32 = _format(23, -126, (2 - 2.0**-23) * 2.0**127)
_TF32 = _format(10, -126, (2 - 2.0**-10) * 2.0**127)
FLOAT16 = _format(10, -14, 65504.0)
BFLOAT16 = _format(7, -126, (2 - 2.0**-7) * 2.0**127)

# A complex dtype has the format of its parts.
FORMATS = {
    **dict.fromkeys(("float64", "complex128"), FLOAT64),
    **dict.fromkeys(("float32", "complex64"), FLOAT32),
    **dict.fromkeys(("float16", "complex32"), FLOAT16),
    "bfloat16": BFLOAT16,
    "float8_e4m3fn": _format(3, -6, 448.0),
    "float8_e4m3fnuz": _format(3, -7, 240.0),
    "float8_e5m2": _format(2, -14, 57344.0),
    "float8_e5m2fnuz": _format(2, -15, 57344.0),
    "float8_e8m0fnu": _format(0, -127, 2.0**127),
}
# What a precision flag lets a matrix unit shorten float32 factors to. HF32 is taken as TF32.
SHORTENED = {"tf32": _TF32, "hf32": _TF32, "fp16": FLOAT16, "bf16": BFLOAT16}
