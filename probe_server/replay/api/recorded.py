"""A call from a dump, which holds what the call returned but not what else it wrote."""

from dataclasses import dataclass
from typing import Any

import torch

from probe_proto.call import Call
from probe_server.replay.replay import Output
from probe_server.replay.rule import NotJudged


@dataclass
class Recorded(Call):
    inputs_after: bool = False  # Whether its inputs may have been recorded after it ran.


def written(
    call: Recorded, results: list[Output], trial: list[Any], targets: list[torch.Tensor]
) -> list[torch.Tensor | None]:
    """Return what the dump shows of each written argument.

    `trial` is what the server's run returned, and `targets` what it wrote. For a call that returns
    nothing, a dump may hold its first argument.
    """
    returned = targets[:1] if len(trial) == 1 and trial[0] is None else trial
    shown = {id(value): result.actual for value, result in zip(returned, results, strict=False)}
    if any(id(target) in shown for target in targets):
        require_inputs(call)
    return [shown.get(id(target)) for target in targets]


def require_inputs(call: Call) -> None:
    """For a call that overwrites its input."""
    if isinstance(call, Recorded) and call.inputs_after:
        raise NotJudged("this release of msprobe may have recorded its inputs after the call")
