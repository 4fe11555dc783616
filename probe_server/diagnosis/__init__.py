"""From a verdict to a fix: what is wrong with a call, where, and how to show it again.

The modules need torch. `Destination` does not, since the server's own process makes it.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Destination:
    """The place for what is kept of a rank's failing calls."""

    folder: str  # The job's.
    stamp: str
    rank: int = 0
    error_data: bool = False  # Whether to keep the tensors of each, beside the reproducers.
