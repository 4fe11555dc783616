"""What MindSpore and PyTorch call the same operators and parameters."""

import re
from functools import lru_cache

from probe_server.compare.mapping_files import ApiRule

# Without underscores or capitals. Each line is one operator, under its first word.
_OPERATORS = """
    add biasadd
    sub subtract
    mul multiply
    div truediv realdiv divide truedivide
    matmul mm bmm batchmatmul
    linear dense
    cat concat concatenate
    sum reducesum
    mean reducemean
    amax reducemax
    amin reducemin
    neg negative
    clamp clip clipbyvalue
    eq equal
    ne notequal
    gt greater
    ge greaterequal
    lt less
    le lessequal
    reshape view
    transpose permute swapaxes
    unsqueeze expanddims
    expand broadcastto
    to cast astype type typeas float half bfloat16
    hardswish hswish
    hardsigmoid hsigmoid
    maxpool2d maxpool maxpoolwithargmaxv2
    avgpool2d avgpool
    fusionattention flashattentionscore
    rotarymul rotarypositionembedding
"""
_FIRST = {word: line.split()[0] for line in _OPERATORS.splitlines() for word in line.split()}
_SIDELESS = re.compile(r"^__(?:r(?=add|mul|and|or|xor)|i(?!nv))")
PARAMETERS = {
    "gamma": "weight", "beta": "bias", "embedding_table": "weight", "w": "weight",
    "moving_mean": "running_mean", "moving_variance": "running_var",
}  # fmt: skip
# PyTorch keeps these as buffers, which are not dumped.
BUFFERS = ("running_mean", "running_var")
# Operators whose arguments cannot be told apart by their shapes, or whose names mislead.
RULES = (
    ApiRule(
        ("Primitive.BatchNorm", "Functional.batch_norm"),
        (("0", "0"), ("1", "3"), ("2", "4"), ("3", "1"), ("4", "2")),
    ),
    ApiRule(("Primitive.Gather", "Functional.embedding")),
    ApiRule(("Functional.gather", "Functional.embedding")),
)
_SCRATCH = re.compile(
    r"Primitive\.\S+\.(?:BatchNorm\.\d+\.forward\.output\.[1-4]"
    r"|FlashAttentionScore\.\d+\.forward\.output\.2"
    r"|(?:Adam\w*|Apply\w+|SGD|Assign\w*)\.\d+\.forward\.output\.\d)"
)


def is_scratch(row: str) -> bool:
    """Whether it is an output that is kept for backward, or stands in for a write."""
    return bool(_SCRATCH.fullmatch(row))


@lru_cache(maxsize=4096)
def operator(api: str) -> str:
    """Return the common name of `__add__`, `npu_rms_norm`, or a primitive like `add.BiasAdd`."""
    bare = _SIDELESS.sub("", api.rpartition(".")[2]).removeprefix("npu_")
    bare = bare.replace("_", "").lower().removesuffix("ext")
    return _FIRST.get(bare, bare)
