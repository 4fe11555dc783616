"""Tells a model's work from that of a thread which loads batches or weights, or logs figures."""

import re
from functools import lru_cache

_NAMES = re.compile(
    r"backward|grad|_*(r|batch)?matmul\w*|b?mm|mv|(add|badd)b?m[mv]_?|(bi)?linear(_dynamic)?|dense"
    r"|einsum|tensordot|_(scaled|int|grouped|weight_\w+)_mm|linalg_(?!\w*norm)\w+"
    r"|conv(_transpose)?\dd|\w*attention\w*|(layer|batch|group|instance|rms)_?norm|lstm|gru"
    r"|embedding(_bag)?|(log_?)?softmax|(leaky_)?relu_?|gelu|silu|tanh|sigmoid"
    r"|cross_entropy|\w+_loss|npu_\w*(matmul|linear|norm|glu|gelu|rotary)\w*",
    re.IGNORECASE,
)


@lru_cache(maxsize=4096)
def is_model_work(name: str) -> bool:
    """`name` is a function's, an operator's (`mm.default`) or an API's (`Mint.matmul`)."""
    return any(map(_NAMES.fullmatch, name.split(".")))
