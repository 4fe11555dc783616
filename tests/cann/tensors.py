"""Tensors in device memory, read as NumPy arrays and written back with one rounding."""

import math
from dataclasses import dataclass

import numpy as np

from tests.cann import narrow

# aclDataType, and how each is stored. bfloat16 is the upper half of a float32.
DTYPES = {
    0: "float32", 1: "float16", 2: "int8", 3: "int32", 4: "uint8", 6: "int16", 7: "uint16",
    8: "uint32", 9: "int64", 10: "uint64", 11: "float64", 12: "bool", 16: "complex64",
    17: "complex128", 27: "bfloat16", 29: "int4", 34: "hifloat8", 35: "float8_e5m2",
    36: "float8_e4m3fn", 37: "e8m0", 40: "float4_e2m1", 41: "float4_e1m2",
}  # fmt: skip
_LARGEST = {"float16": 65504.0, "bfloat16": 3.3895313892515355e38, "float32": 3.4028234663852886e38}
_PLAIN_FORMATS = (0, 1, 2, 30, 47)  # NCHW, NHWC, ND, NCDHW and NCL.
NC1HWC0, FRACTAL_NZ = 3, 29


class Chip:
    """The device's state. The runtime sets the name and the mode with each launch."""

    name = ""
    saturates = False
    overflowed = False

    @property
    def is_950(self):
        return self.name.startswith("Ascend950")


chip = Chip()


def rounded(values, dtype):
    """Return float32 `values` as the floating `dtype` holds them, rounded to the nearest even."""
    values = np.asarray(values, np.float32)
    if dtype != "bfloat16":
        return values.astype(dtype).astype(np.float32)
    is_lost = np.isnan(values) & (values.view(np.uint32) << np.uint32(16) != 0)  # Or it is copied.
    return np.where(is_lost, np.float32("nan"), shortened(values, 7))


def shortened(values, fraction_bits):
    bits, dropped = values.view(np.uint32), np.uint32(23 - fraction_bits)
    half = np.uint32((1 << (22 - fraction_bits)) - 1) + ((bits >> dropped) & np.uint32(1))
    return np.asarray((bits + half) >> dropped << dropped).view(np.float32)


@dataclass
class Tensor:
    """An aclTensor, or an operand of an aclop operator."""

    memory: object
    address: int
    dtype: str
    shape: tuple
    strides: tuple
    offset: int = 0
    format: int = 2
    storage_shape: tuple = ()
    handle: int = 0

    @property
    def size(self):
        return math.prod(self.shape)

    def read(self):
        """Return a copy, in float32 if the dtype is a narrower floating one."""
        stored = self._view(self._storage() if self._is_plain() else self._untiled().ravel())
        if self.dtype in narrow.NUMBERS:
            return narrow.NUMBERS[self.dtype][stored].astype(np.float32, order="C")
        if self.dtype == "bfloat16":
            return np.asarray(stored.astype(np.uint32) << np.uint32(16)).view(np.float32)
        return stored.astype(np.float32 if self.dtype == "float16" else self.dtype, order="C")

    def write(self, values):
        """`values` has the same number of elements, or is broadcast."""
        values = np.asarray(values)
        if values.size == self.size:
            values = values.reshape(self.shape)
        if self.dtype == "bfloat16":
            values = np.asarray(rounded(values, "bfloat16")).view(np.uint32) >> np.uint32(16)
        if self.dtype in narrow.NUMBERS:
            values = narrow.patterns(values, self.dtype)
        if self._is_plain():
            self._view(flat := self._storage())[...] = values
            if narrow.is_4_bit(self.dtype):
                self._bytes(len(flat) // 2)[:] = narrow.joined(flat)
            return
        whole = self._untiled()
        self._view(whole.reshape(-1))[...] = values
        self._tile(whole)

    def saturated(self, values):
        """In saturation mode an overflow gives the largest number, a NaN 0, and both set a flag."""
        if not chip.saturates or (largest := _LARGEST.get(self.dtype)) is None:
            return values
        chip.overflowed |= not np.isfinite(rounded(values, self.dtype)).all()
        return np.clip(np.nan_to_num(np.asarray(values, np.float32)), -largest, largest)

    def _is_plain(self):
        if self.format not in (*_PLAIN_FORMATS, NC1HWC0, FRACTAL_NZ):
            raise NotImplementedError(f"the stand-in has no format {self.format}")
        return self.format in _PLAIN_FORMATS

    def _storage(self):
        """Return its elements in memory. For a dtype of 4 bits they are a copy, one to a byte."""
        dtype = "uint16" if self.dtype == "bfloat16" else self.dtype
        dtype = np.dtype("uint8" if dtype in narrow.NUMBERS else dtype)
        if not self.size:
            return np.empty(0, dtype)
        if self.address < 0:
            raise ValueError("the tensor does not lie in device memory")
        count = math.prod(self.storage_shape)
        if self._is_plain():
            steps = zip(self.shape, self.strides, strict=True)
            count = self.offset + 1 + sum((size - 1) * step for size, step in steps)
        if narrow.is_4_bit(self.dtype):
            return narrow.split(self._bytes(-(-count // 2)))
        return np.frombuffer(self.memory, dtype, count, self.address)

    def _bytes(self, count):
        return np.frombuffer(self.memory, np.uint8, count, self.address)

    def _view(self, flat):
        steps = [step * flat.itemsize for step in self.strides]
        return np.lib.stride_tricks.as_strided(flat[self.offset :], self.shape, steps)

    def _matrix_shape(self):
        """The last two dimensions of what was tiled, of which this may be a transpose."""
        rows, columns = (1, 1, *self.shape)[-2:]
        return (columns, rows) if columns > 1 and self.strides[-1] > 1 else (rows, columns)

    def _untiled(self):
        """FRACTAL_NZ is [..., column tiles, row tiles, 16 rows, a tile's columns].

        NC1HWC0 is [images, groups of channels, rows, columns, a group's channels].
        """
        if self.format == NC1HWC0:
            images, _, rows, columns, _ = self.storage_shape
            grouped = np.moveaxis(self._storage().reshape(self.storage_shape), -1, 2)
            return grouped.reshape(images, -1, rows, columns)[:, : self.shape[1]].copy()
        *_, across, down, height, width = self.storage_shape
        tiles = self._storage().reshape(-1, across, down * height, width)
        padded = tiles.swapaxes(1, 2).reshape(-1, down * height, across * width)
        rows, columns = self._matrix_shape()
        return padded[:, :rows, :columns].copy()

    def _tile(self, whole):
        if self.format == NC1HWC0:
            images, groups, rows, columns, width = self.storage_shape
            padded = np.zeros((images, groups * width, rows, columns), whole.dtype)
            padded[:, : whole.shape[1]] = whole
            grouped = padded.reshape(images, groups, width, rows, columns)
            self._storage()[:] = np.moveaxis(grouped, 2, -1).ravel()
            return
        *_, across, down, height, width = self.storage_shape
        padded = np.zeros((len(whole), down * height, across * width), whole.dtype)
        padded[:, : whole.shape[1], : whole.shape[2]] = whole
        self._storage()[:] = padded.reshape(-1, down * height, across, width).swapaxes(1, 2).ravel()
