"""An output that did not pass, with what the verdict knew of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from probe_server.replay.replay import Output, Replay
from probe_server.verdict.comparison import Decision
from probe_server.verdict.outcome import Row


class Fault(NamedTuple):
    row: Row
    decision: Decision
    replay: Replay
    output: Output
    expected: Any  # A tensor, or the law of a random output.
    position: int | None = None  # Among the replay's outputs. None for an input that changed.
    dtype: torch.dtype | None = None  # The one that was due, if the output has another.


OnFault = Callable[[Fault], None]
