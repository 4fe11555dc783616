"""A failing call as plain data, which the scripts in `kit` load."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from probe_proto.call import Call, Excerpt, Symbol, Tensor, leaves, map_leaves, stored_shape
from probe_proto.torch_values import from_symbol, to_torch
from probe_server.diagnosis import excerpts
from probe_server.diagnosis.kit import reproduce
from probe_server.diagnosis.patterns import located
from probe_server.replay import formats
from probe_server.replay.rule import Law
from probe_server.verdict.output_verdict import Fault

_MOST_WATCHED = 4096
_LARGEST_KEPT_WHOLE = 1 << 22  # Elements of an output.
# An element that was right is wrong in another run if it is off by this share of its own size and
# the typical one, which is several times what TF32 or another order of summation does.
_PLAINLY_OFF = 2**-7
_TIMES_THE_RIGHT_ONES_ERROR = 8
_IN_PLACE = re.compile(r"[^_]_$|\.__(i(?!nvert)|set)\w+$")
# Half the recorded gap must lie beyond what another draw may differ by.
_STANDARD_ERRORS = 10
# Views keep their offsets in these, since a kernel may be wrong only when it is misaligned.
_ALIGNMENT = 512


class NotKept(Exception):
    """A failing call is not saved. The text is the reason."""


def pack(call: Call, fault: Fault | None, found: str) -> dict[str, Any]:
    """Return the content of call.pt. `fault` is None if the only fault is a stray write."""
    renumbered = {v.storage for v in leaves([*call.originals.values()]) if isinstance(v, Tensor)}
    if fault and fault.output.record and fault.output.record.storage in renumbered:
        raise NotKept("the indices that it overwrote were sent renumbered")
    records: list[Tensor] = []
    home = min({t.device.partition(":")[0] for t in call.inputs} - {"cpu"}, default="cpu")

    def number(record: Tensor) -> int:
        for at, known in enumerate(records):
            if _view(known) == _view(record):
                return at
        records.append(record)
        return len(records) - 1

    def plain(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return {"tensor": number(leaf)}
        if isinstance(leaf, complex):
            return {"complex": [leaf.real, leaf.imag]}
        return _symbol(leaf, home) if isinstance(leaf, Symbol) else leaf

    given = [call.originals.get(at, value) for at, value in enumerate(call.arguments)]
    args = map_leaves(plain, given[: len(call.args)])
    kwargs = dict(zip(call.kwargs, map_leaves(plain, given[len(call.args) :]), strict=True))
    incoming = None
    if call.incoming is not None:  # Each gradient gets memory of its own.
        own = enumerate(leaves(call.incoming), 1)
        incoming = [g and plain(replace(g, storage=-at, offset=0)) for at, g in own]
    check: dict[str, Any] = {"kind": "stray"} if fault is None else _check(call, fault, number)
    if fault is not None and (part := excerpts.excerpt_of(call, fault.output.record)):
        check["excerpt"] = {"shape": list(part.shape), "kept": _kept(part)}
    in_place = bool(_IN_PLACE.search(call.operator) or call.kwargs.get("inplace"))
    return {
        "format": reproduce.FORMAT,
        "operator": call.operator,
        "found": found,
        "device": home,
        "found_on": next((t.device for t in call.inputs if t.device.startswith(home)), home),
        "precision": dict(call.precision),
        "tensors": [_whole_spec(call, record, records, home) for record in records],
        "args": args,
        "kwargs": kwargs,
        "incoming": incoming,
        "clones": incoming is not None and in_place,  # Autograd lets no leaf be written.
        "check": check,
    }


def _view(record: Tensor) -> object:
    return replace(record, data=b"")


def _symbol(symbol: Symbol, home: str) -> Any:
    value = from_symbol(symbol)
    if symbol.kind == "device":
        return {"device": symbol.name == "cpu" and home != "cpu"}
    if isinstance(value, slice):
        return {"slice": [value.start, value.stop, value.step]}
    if symbol.kind == "ellipsis":
        return {"ellipsis": None}
    return None if value is None else {"constant": symbol.name}


def _spec(record: Tensor, records: list[Tensor], home: str) -> dict[str, Any]:
    first = min(r.offset * _item_size(r) for r in records if r.storage == record.storage)
    stored = replace(record, shape=tuple(stored_shape(record.shape, record.strides)))
    return {
        "values": to_torch(stored, borrow=True),
        "shape": list(record.shape),
        "strides": list(record.strides),
        "storage": record.storage,
        "offset": record.offset - (first - first % _ALIGNMENT) // _item_size(record),
        "on_host": record.device == "cpu" and home != "cpu",
        "requires_grad": record.requires_grad,
    }


def _whole_spec(call: Call, record: Tensor, records: list[Tensor], home: str) -> dict[str, Any]:
    """An excerpt gets its real layout, since the fault may need the tensor's real size."""
    spec = _spec(record, records, home)
    if part := excerpts.excerpt_of(call, record):
        offset = part.offset % (_ALIGNMENT // _item_size(record))
        spec.update(shape=list(part.shape), strides=list(part.strides), offset=offset)
        spec["kept"] = _kept(part)
    return spec


def _kept(part: Excerpt) -> dict[int, torch.Tensor]:
    return {dimension: torch.tensor(indices) for dimension, indices in part.kept.items()}


def _item_size(record: Tensor) -> int:
    return int(from_symbol(Symbol("dtype", record.dtype)).itemsize)


def _check(call: Call, fault: Fault, number: Any) -> dict[str, Any]:
    actual, expected, record = fault.output.actual, fault.expected, fault.output.record
    if call.incoming is not None:
        place, position = "gradient", number(record)
    elif fault.output.before is not None:
        place, position = "input", number(record)
    else:
        results = enumerate(leaves(call.result))
        default = fault.position or 0
        place, position = "result", next((at for at, r in results if r is record), default)
    check = {
        "kind": "form",
        "place": place,
        "position": position,
        "shape": list((fault.whole.actual if fault.whole else expected).shape),
        "dtype": fault.dtype and str(fault.dtype),
    }
    if actual is None or fault.dtype or tuple(actual.shape) != tuple(expected.shape):
        return check
    recorded = reproduce.wide(actual)
    if isinstance(expected, Law) or "dropout" in call.operator:  # The next draw will differ.
        right = _typical(expected, recorded) if isinstance(expected, Law) else expected
        recorded, right = reproduce.moments(recorded), reproduce.moments(reproduce.wide(right))
        kind, indices = "moments", reproduce.distance(recorded, right).argmax()[None]
        chance = right[1].abs() * _STANDARD_ERRORS / actual.numel() ** 0.5
        if not reproduce.distance(recorded, right).max() > chance:
            raise NotKept("it is random, and another draw's mean and deviation would not show it")
    else:
        right = reproduce.wide(formats.rounded(expected, actual.dtype))
        error = reproduce.distance(recorded, right).flatten()
        off = fault.decision.off if located(fault) else None
        off = (error >= error.max() / 2).nonzero().flatten() if off is None else off
        kind, indices = "elements", off[:_MOST_WATCHED].clone()
    unit = formats.number_format(actual.dtype).unit if formats.holds_fractions(actual) else 0.0
    taken = {"expected": right.take(indices), "recorded": recorded.take(indices)}
    unique = located(fault) and not fault.replay.rule.follows_ties
    if fault.whole and kind == "elements":
        indices = fault.whole.placed(indices)
    elif kind == "elements" and unit and unique and fault.decision.off is not None:
        check["elsewhere"] = _elsewhere(recorded, right, fault.decision.off, unit)
    return {**check, **taken, "kind": kind, "indices": indices, "rounding": 4 * unit}


def _elsewhere(
    recorded: torch.Tensor, right: torch.Tensor, off: torch.Tensor, unit: float
) -> dict[str, Any] | None:
    """Return what shows a fault that hits a few elements, and other ones in each run."""
    if not 2 * len(off) <= right.numel() <= _LARGEST_KEPT_WHOLE:
        return None
    honest = float(reproduce.distance(recorded, right).flatten().index_fill(0, off, 0).max())
    share = max(_PLAINLY_OFF, (4 * unit) ** 0.5)
    typical = float(right.abs().nan_to_num(0, 0, 0).square().mean().sqrt())
    floor = max(share * typical, _TIMES_THE_RIGHT_ONES_ERROR * honest)
    single = unit >= formats.SINGLE_UNIT and not right.is_complex()
    return {"expected": right.float() if single else right, "share": share, "floor": floor}


def _typical(law: Law, like: torch.Tensor) -> torch.Tensor:
    """Draw from `law`, by bisection on its distribution function."""
    generator = torch.Generator().manual_seed(0)
    chances = torch.rand(like.shape, generator=generator, dtype=torch.float64)
    high = torch.full_like(chances, 2.0**64)
    low = -high
    for _ in range(100):
        middle = (low + high) / 2
        below = law.cdf(middle) < chances
        low, high = torch.where(below, middle, low), torch.where(below, high, middle)
    return high


def save_mindspore(call: Call, fault: Fault | None, found: str, path: Path) -> None:
    """Write call.npz. Its array `case` is JSON, which names the other arrays."""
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

    case = pack(call, fault, found)
    case["writes"] = bool(call.writes) or fault.output.before is not None
    text = json.dumps(described(case))
    np.savez(path, case=np.frombuffer(text.encode(), np.uint8), **arrays)
