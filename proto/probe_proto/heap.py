"""Keeps freed memory for the next call, since touching fresh pages costs more than a copy."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_BLOCK = 32 << 20  # glibc allows no more.
_MOST_KEPT = 256 << 20


def reuse_freed_memory(limit: int) -> None:
    """Keep up to an eighth of `limit`. Only glibc can be told to."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        kept = min(limit // 8, _MOST_KEPT)
        mallopt(_M_TRIM_THRESHOLD, kept)
        mallopt(_M_MMAP_THRESHOLD, min(kept // 2, _LARGEST_BLOCK))
