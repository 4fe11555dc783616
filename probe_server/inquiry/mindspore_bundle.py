"""A failing call of MindSpore's as NumPy arrays, which `kit/reproduce_mindspore.py` loads."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from probe_proto.call import Call
from probe_server.inquiry import bundle
from probe_server.inquiry.bundle import NotKept
from probe_server.verdict.fault import Fault


def save(call: Call, fault: Fault | None, found: str, path: Path) -> None:
    """The array `case` is JSON, which names the other arrays."""
    if fault is None:
        raise NotKept("MindSpore offers no way to watch the memory beside a tensor")
    if "dropout" in call.operator.lower():
        raise NotKept("it is random, and the next draw would drop other elements")
    arrays: dict[str, Any] = {}

    def described(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            name, dtype = str(len(arrays)), str(value.dtype).removeprefix("torch.")
            arrays[name] = (value.float() if dtype == "bfloat16" else value).numpy()
            return {"array": name, "dtype": dtype}
        if isinstance(value, dict):
            return {key: described(item) for key, item in value.items()}
        if isinstance(value, tuple):  # MindSpore tells the two apart.
            return {"tuple": described(list(value))}
        return [described(item) for item in value] if isinstance(value, list) else value

    case = bundle.pack(call, fault, found)
    case["writes"] = bool(call.writes) or fault.output.before is not None
    text = json.dumps(described(case))
    np.savez(path, case=np.frombuffer(text.encode(), np.uint8), **arrays)
