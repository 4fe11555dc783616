"""What a rank tells of an operator that fuses a matrix product with a collective.

A result is cut into **pieces** of rows, by where they come from. Each piece is a sum of products.
Its rows and its columns are cut into buckets and summed under signs that all ranks share, which
gives a small matrix `S Y R`. A product is linear, so that equals the sum of the `(S X) (W R)`.
"""

from dataclasses import dataclass, field
from enum import Enum

KIND = "fused"  # Of their parts.
# The operators that are judged in this way.
OPERATORS = (
    "npu.npu_all_gather_base_mm",
    "npu.npu_mm_reduce_scatter_base",
    "npu.npu_mm_all_reduce_base",
    "npu.npu_alltoallv_gmm",
    "npu.npu_gmm_alltoallv",
)


class Role(str, Enum):
    RESULT = "result"  # `S Y R`, or the checksum of a piece that was only moved.
    TERM = "term"  # `(S X) (W R)`, from a rank that has both factors.
    LEFT = "left"  # `S X`, from the rank that sends the rows.
    RIGHT = "right"  # `W R`, transposed, from their receiver. The pieces use these in turn.
    SOURCE = "source"  # The checksum of a piece that is only moved.


@dataclass
class Block:
    """The sketch of a piece, or of what enters it. Arrays are of little-endian float32."""

    role: str  # A `Role`.
    output: int  # The position among the operator's results.
    receiver: int  # The index of the rank that has the piece, or `EVERY_RANK`.
    piece: int
    rows: int = 0  # With `columns`, the piece's shape.
    columns: int = 0
    height: int = 0  # The rows of `sums`.
    sums: bytes = field(default=b"", repr=False)
    norms: bytes = field(default=b"", repr=False)  # Of each bucket. A term's are estimates.
    checksum: int = 0
