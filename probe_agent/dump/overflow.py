"""`overflow_check`: measures every call, and writes those that make a NaN or an infinity."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from probe_agent.dump.adapter import Call, Role, Tensors
from probe_agent.dump.dumper import Dumper, Skip
from probe_agent.dump.elements import Element, elements_in
from probe_agent.dump.recorder import Entry, Recorder

_INPUTS = ("input_args", "input_kwargs")
# Masks hide a position with a dtype's lowest number (float16, bfloat16, float32, float64), or with
# a power of ten from -1e4 down. Added up or cast to a narrower dtype, they become -inf, as meant.
_LOWEST = (-65504.0, -3.3895313892515355e38, -3.4028234663852886e38, -1.7976931348623157e308)
_MILDEST_MASK = -1e4
_FLOAT32_ROUNDING = 1e-7


def make_recorder(dumper: Dumper, tensors: Tensors) -> Recorder:
    """Return the recorder that the dump's task needs."""
    return (_OverflowRecorder if dumper.settings.checks_overflow else Recorder)(dumper, tensors)


class _OverflowRecorder(Recorder):
    """A recorder that holds each entry back, and writes it only if its call overflowed."""

    def describe(
        self, entry: Entry, tensor: Any, path: str, role: Role, unread: str = ""
    ) -> Element:
        if unread:
            return self._tensors.describe(tensor, "", unread)
        entry.retained.append(self._tensors.retain(tensor, f"{entry.names[0]}.{path}", role))
        return entry.retained[-1].element

    def kept_for_backward(self, forward: Entry) -> Entry:
        return replace(forward, retained=[t for t in forward.retained if t.until_backward])

    def end_backward(self, forward: Entry, backward: Entry) -> None:
        given = _elements(forward, *_INPUTS, "output") + _elements(backward, "input")
        if kind := self._judge(backward, "", given):
            if not forward.written:  # Backward is replayed from it.
                self._write(forward)
            self._report(backward, kind)

    def _end_forward(self, call: Call, entry: Entry) -> None:
        if call.kind and call.kind.collective:  # It brings in what other ranks made.
            self.dumper.count(Skip.UNREAD)
        elif kind := self._judge(entry, call.operator, _elements(entry, *_INPUTS)):
            self._report(entry, kind)

    def _reads_inputs(self, chosen: bool) -> bool:
        return True  # Backward is judged by them too.

    def _write(self, entry: Entry) -> None:
        """Save the tensors first. One that is gone keeps its statistics, and gets no file."""
        for tensor in entry.retained:
            if data_name := tensor.save():
                tensor.element["data_name"] = data_name
        super()._write(entry)

    def _judge(self, entry: Entry, operator: str, given: list[Element]) -> str:
        """Return `nan` or `inf` if the call made one. Any other call is counted."""
        dumper, results = self.dumper, _elements(entry, "output")
        if any(e.get("unread", "overwritten") != "overwritten" for e in given + results):
            dumper.count(Skip.UNREAD)
            return ""
        if kind := _made(operator, given, results):
            return kind
        dumper.count(Skip.NO_OVERFLOW)
        passes_nan_on = any(e.get("nan") for e in results) and any(e.get("nan") for e in given)
        if passes_nan_on and not dumper.overflows:
            dumper.say_once(
                "nan_from_elsewhere",
                f"step {dumper.step}: {entry.names[0]} was given a NaN that no checked call made; "
                "it comes from the data, another rank, an earlier step or a kernel outside the "
                "framework",
            )
        return ""

    def _report(self, entry: Entry, kind: str) -> None:
        entry.context["overflow"] = kind
        self._write(entry)
        what = "a NaN" if kind == "nan" else "an infinity"
        where = " in ".join(filter(None, [entry.context["source"], entry.context["module"]]))
        self.dumper.note_overflow(
            f"{entry.names[0]} made {what}" + (f", at {where}" if where else "")
        )


def _elements(entry: Entry, *keys: str) -> list[Element]:
    return list(elements_in([entry.fields.get(key) for key in keys]))


def _kinds(elements: Iterable[Element]) -> set[str]:
    """Return which of `nan`, `posinf` and `neginf` occur in tensors and scalars."""
    found = set()
    for element in elements:
        found |= {kind for kind in ("nan", "posinf", "neginf") if element.get(kind)}
        if element["type"] == "float" and not math.isfinite(value := element["value"]):
            found.add("nan" if math.isnan(value) else "posinf" if value > 0 else "neginf")
    return found


def _made(operator: str, inputs: Sequence[Element], outputs: Sequence[Element]) -> str:
    """Return `nan` or `inf` if the call made one, and nothing if it at most passed one on.

    `operator` is the bare name, and empty for a backward call, which makes no mask.
    """
    if not (after := _kinds(outputs)) or "nan" in (before := _kinds(inputs)):
        return ""
    if "nan" in after:
        return "nan"
    if before or (operator and after == {"neginf"} and _makes_mask(operator, inputs)):
        return ""
    return "inf"


def _makes_mask(operator: str, inputs: Sequence[Element]) -> bool:
    if operator.rstrip("_") == "log":
        return _is_constant_mask(inputs[0])
    lowest = (e["value"] if e["type"] == "float" else e.get("Min") for e in inputs)
    return any(isinstance(value, float) and _hides(value) for value in lowest)


def _hides(value: float) -> bool:
    if value > _MILDEST_MASK:
        return False
    power = 10.0 ** min(round(math.log10(-value)), 308)
    return value in _LOWEST or math.isclose(-value, power, rel_tol=_FLOAT32_ROUNDING)


def _is_constant_mask(tensor: Element) -> bool:
    """Between 0 and 1, the squares add up to the sum only if each is 0 or 1."""
    if tensor.get("requires_grad") or tensor.get("Min") != 0 or tensor.get("Max") != 1:
        return False
    if tensor["Mean"] is None:  # Integers or bools.
        return True
    total = tensor["Mean"] * math.prod(tensor["shape"])
    return math.isclose(tensor["Norm"] ** 2, total, rel_tol=10 * _FLOAT32_ROUNDING)
