"""The replays of this process that were meant for a GPU and ran on the CPU."""

from collections import deque

_errors: deque[str] = deque(maxlen=1000)


def note(error: Exception | None = None) -> None:
    """`error` is what the GPU raised, if it was tried."""
    _errors.append(str(error or ""))


def take() -> list[str]:
    """Return the error of each one since this was last called."""
    errors = list(_errors)
    _errors.clear()
    return errors
