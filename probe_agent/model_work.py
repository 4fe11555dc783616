"""Tells a model's work from that of a thread which loads batches or weights, or logs figures."""

import re
from functools import lru_cache

_NAMES = re.compile(
    r"backward|grad|_*(r|batch)?matmul\w*|b?mm|mv|(add|badd)b?m[mv]_?|(bi)?linear|dense|einsum"
    r"|tensordot|_(scaled|int|grouped|weight_\w+)_mm|linalg_(?!\w*norm)\w+|conv(_transpose)?\dd"
    r"|\w*attention\w*|(layer|batch|group|instance|rms)_?norm|embedding(_bag)?|lstm|gru"
    r"|(log_?)?softmax|(leaky_)?relu_?|gelu|silu|tanh|sigmoid|cross_entropy|\w+_loss"
    r"|npu_\w*(matmul|linear|norm|glu|gelu|rotary)\w*",
    re.IGNORECASE,
)


@lru_cache(maxsize=4096)
def is_model_work(name: str) -> bool:
    """`name` is a function's, an operator's (`mm.default`) or an API's (`Mint.matmul`)."""
    return any(map(_NAMES.fullmatch, name.split(".")))
