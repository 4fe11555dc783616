"""`-save_error_data`: the tensors of a call that did not pass, under msprobe's file names."""

import re
from pathlib import Path
from typing import Any

import torch

from probe_proto.call import Call, Tensor, leaves
from probe_proto.torch_values import to_torch
from probe_server.offline.messages import RECORDED
from probe_server.replay import templates


def save(folder: Path, name: str, backward: bool, origin: str, call: Call) -> None:
    """Raises OSError."""
    direction = "backward" if backward else "forward"
    # What the job gave is filed apart, since its inputs need not be the generated ones.
    side = "recorded" if origin == RECORDED else "device"
    arguments = [call.args, list(call.kwargs.values())]
    parts: dict[str, Any] = {f"{direction}.input": call.incoming or arguments}
    if call.incoming:
        parts["forward.input"] = arguments
    replays = [replay.prepared() for replay in templates.replays(call)]
    parts[f"{direction}.output.{side}"] = [o.actual for replay in replays for o in replay.outputs]
    parts[f"{direction}.output.bench"] = [r.expected(torch.device("cpu")) for r in replays]
    folder.mkdir(exist_ok=True)
    stem = re.sub(r"[^\w.]", "_", name)[:150]
    for part, values in parts.items():
        for position, value in enumerate(leaves(values)):
            tensor = to_torch(value) if isinstance(value, Tensor) else value
            if isinstance(tensor, torch.Tensor):
                with (folder / f"{stem}.{part}.{position}.pt").open("wb") as file:
                    torch.save(tensor.detach().clone(), file)
