"""`overflow_check`: measures every call, and writes those that make a NaN or an infinity."""

import weakref
from dataclasses import replace
from typing import Any

import torch

from probe_agent.dump.dumper import Skip
from probe_agent.dump.elements import Element, elements_in
from probe_agent.dump.entries import Record
from probe_agent.pytorch.dump import statistics
from probe_agent.pytorch.dump.entries import Entries, OpenCall, Seen
from probe_agent.pytorch.dump.tensors import local_part

_INPUTS = ("input_args", "input_kwargs")
_FINGERPRINT = ("Max", "Min", "Mean", "Norm", "nonzero", "nan", "posinf", "neginf")


class OverflowEntries(Entries):
    """Forward's tensors are held weakly, so the job needs no more of the device's memory.

    Those that backward needs are still there when it overflows, since autograd holds them.
    """

    def tensor(self, record: Record, tensor: torch.Tensor, path: str, unread: str = "") -> Element:
        element = super().tensor(record, tensor, path, unread)
        if "unread" in element:
            return element
        if not tensor.is_cpu and statistics.saturates(tensor.device.type):
            self.dumper.say_once(
                "saturation",
                "this NPU saturates instead of making infinities, so overflow_check cannot see "
                "an overflow; set INF_NAN_MODE_ENABLE=1 if the chip has that mode",
            )
        file = f"{record.names[0]}.{path}"
        if record.names[0].endswith(".backward"):
            held = tensor.detach()
            record.seen.append(Seen(element, file, lambda: held))
        else:
            record.seen.append(Seen(element, file, weakref.ref(tensor)))
        return element

    def end_backward(self, forward: Record, backward: Record) -> None:
        given = _elements(forward, *_INPUTS, "output") + _elements(backward, "input")
        if kind := self._judge(backward, "", given):
            if not forward.written and forward.entry:  # Backward is replayed from it.
                self._write_with_tensors(forward)
            self._report(backward, kind)

    def _reads_inputs(self, call: OpenCall) -> bool:
        return True  # Backward is judged by them too.

    def _describe_inputs(self, call: OpenCall) -> None:
        super()._describe_inputs(call)
        if call.kind is None or not (call.kind.in_place or call.kind.updates_out):
            return
        path = "kwargs.out" if call.kind.updates_out else "input.0"
        written, seen = f"{call.names.forward[0]}.{path}.", call.record.seen
        for at, (element, file, reference) in enumerate(seen):
            if f"{file}.".startswith(written) and (tensor := reference()) is not None:
                values = local_part(tensor).detach()
                copy = values.clone() if values.is_cpu else statistics.on_host(values)
                seen[at] = Seen(element, file, _Copy(copy))

    def _end_forward(self, call: OpenCall) -> None:
        record = call.record
        if call.kind is not None and call.kind.collective:  # It brings in what other ranks made.
            self.dumper.count(Skip.UNREAD)
            return
        api = record.names[0].split(".")[-3]
        if kind := self._judge(record, api, _elements(record, *_INPUTS)):
            self._report(record, kind)

    def _waiting(self, call: OpenCall) -> Record:
        weak = [seen for seen in call.record.seen if not isinstance(seen.tensor, _Copy)]
        return replace(call.record, seen=weak)

    def _judge(self, record: Record, api: str, given: list[Element]) -> str:
        return self.dumper.judge_overflow(record.names[0], api, given, _elements(record, "output"))

    def _report(self, record: Record, kind: str) -> None:
        record.context["overflow"] = kind
        self._write_with_tensors(record)
        self.dumper.found_overflow(record.names[0], record.context)

    def _write_with_tensors(self, record: Record) -> None:
        """A tensor that is gone, or has changed since, keeps its statistics and gets no file."""
        for element, file, reference in record.seen:
            if (tensor := reference()) is not None and self._unchanged(tensor, element):
                saved = self._elements.describe(tensor, file)
                if "data_name" in saved:
                    element["data_name"] = saved["data_name"]
        record.write(self.dumper)

    def _unchanged(self, tensor: torch.Tensor, before: Element) -> bool:
        if str(tensor.device) != before["device"]:  # It is our own copy.
            return True
        now = self._elements.describe(tensor)
        return all(repr(now.get(key)) == repr(before.get(key)) for key in _FINGERPRINT)


class _Copy:
    """An input as it was before the call wrote it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __call__(self) -> torch.Tensor:
        return self._tensor


def _elements(record: Record, *keys: str) -> list[Element]:
    parts: list[Any] = [record.entry.get(key) for key in keys]
    return list(elements_in(parts))
