"""Puts one task's calls before the judge, under the precision that each origin may have used."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from probe_proto.call import Call, Site, Tensor, leaves
from probe_proto.torch_values import to_torch
from probe_server.diagnosis import Destination
from probe_server.diagnosis.diagnose import judge_and_diagnose
from probe_server.diagnosis.reproducer import write_error_data
from probe_server.dumps.dump import Entry
from probe_server.dumps.elements import Element, tensors_in, walk
from probe_server.replay.habits import MAYBE_NPU
from probe_server.run_ut import arguments
from probe_server.run_ut.tasks import RECORDED, Part, Setup, Task
from probe_server.verdict.judge import judge
from probe_server.verdict.outcome import Method, Row, Status, worst

# msprobe does not record a job's precision flags. These are on by default, on an NPU or a GPU...
_USUAL = {
    "chip": MAYBE_NPU,
    "conv_fp32": "tf32",
    "rnn_fp32": "tf32",
    "float16_partial_sums": "true",
    "bfloat16_partial_sums": "true",
}
# ...and these are a job's choice, or an older chip's.
_POSSIBLE = {"matmul_fp32": "fp16", "conv_fp32": "fp16", "saturation": "true"}
_DOUBT = (
    "right only if the job allowed shortened float32 products (HF32, TF32) or saturated, which "
    "msprobe's dump does not say"
)


class EntryJudge:
    """Judges the calls of one task, and makes a `Part` of each origin's verdicts."""

    def __init__(
        self,
        setup: Setup,
        diagnosed: Counter[Path],
        on_progress: Callable[[], None],
        task: Task,
        entry: Entry,
        autocast: dict[str, str],
    ) -> None:
        self._task, self._setup, self._on_progress = task, setup, on_progress
        self._method, self._diagnosed = Method(setup.standard), diagnosed
        flags = arguments.context(entry).get("precision")
        self._stated = isinstance(flags, dict)
        known = {str(k): str(v) for k, v in flags.items()} if isinstance(flags, dict) else _USUAL
        self._flags = {**known, **autocast}
        self._passed: tuple[Call, list[Row]] | None = None

    def of_device(self, origin: str, calls: list[Call], backward: bool) -> Part:
        part = Part(origin, [])
        for call in calls:
            rows = self._diagnose(call, backward)
            self._passed = (call, rows) if _status(rows) is Status.PASS else None
            self._describe(part, call, rows)
        return part

    def of_record(self, readings: Iterable[Call], backward: bool) -> Part:
        """Judge the record by the first reading under which it is right, or else the first."""
        verdicts: list[tuple[Call, list[Row]]] = []
        for call in readings:
            verdicts.append((call, self._as_passed(call) or self.judge_recorded(call)))
            if _status(verdicts[-1][1]) is Status.PASS:
                del verdicts[:-1]
                break
        part, (call, rows) = Part(RECORDED, []), verdicts[0]
        if _status(rows).is_fault and not any(_DOUBT in row.message for row in rows):
            rows = self._diagnose(replace(call, precision=self._flags), backward)
        self._describe(part, call, rows)
        return part

    def of_figures(self, rows: list[Row], given: Element, outputs: Element) -> list[Part]:
        made = _worst(_figures(outputs))
        ends = _figures(given)
        scalars = [leaf for _, leaf in walk(given) if isinstance(leaf, float)]
        return [Part(RECORDED, rows, made, _given(scalars, ends))] if rows or made else []

    def judge_recorded(self, call: Call) -> list[Row]:
        def under(flags: dict[str, str]) -> list[Row]:
            flagged = replace(call, precision={**self._flags, **flags})
            return judge(flagged, self._method, self._on_progress)

        rows = under({})
        wrong = [row for row in rows if row.status is Status.ERROR]
        if wrong and not self._stated and _status(under(_POSSIBLE)) is Status.PASS:
            for row in wrong:
                row.status, row.message = Status.WARNING, f"{_DOUBT}; {row.message}"
        return rows

    def _diagnose(self, call: Call, backward: bool) -> list[Row]:
        """Judge it, and keep a reproducer and its tensors if it fails."""
        setup = self._setup
        call = replace(call, site=Site(setup.step, self._task.name, backward))
        place = Destination(setup.folder, setup.stamp, setup.rank)
        rows = judge_and_diagnose(call, self._method, place, self._on_progress, self._diagnosed)
        if setup.error_data and _status(rows).is_fault:
            try:
                write_error_data(replace(place, folder=setup.error_data), call)
            except Exception as error:  # The verdict stands without the files.
                next(r for r in rows if r.status.is_fault).message += f"; not saved: {error}"
        return rows

    def _as_passed(self, call: Call) -> list[Row] | None:
        """Return the rows of the call that last passed, if this one has the same bytes."""
        if self._passed is None or self._passed[0].writes:
            return None
        passed, rows = self._passed
        same = passed.operator == call.operator and _content(passed) == _content(call)
        return [replace(row) for row in rows] if same else None

    def _describe(self, part: Part, call: Call, rows: list[Row]) -> None:
        saturates = {**self._flags, **call.precision}.get("saturation") == "true"
        outputs = _extremes([call.result, list(call.writes.values())], saturates)
        if made := _worst(outputs):
            values = list(leaves([call.args, list(call.kwargs.values()), call.incoming]))
            scalars = [value for value in values if isinstance(value, float)]
            if not part.made:  # What one kernel hands the next was not given to the call.
                part.given = _given(scalars, _extremes(values, saturates))
            part.made = "nan" if part.made == "nan" else made
        part.rows += rows


def _status(rows: list[Row]) -> Status:
    return worst(row.status for row in rows)


def _content(call: Call) -> list[Any]:
    values = leaves([call.args, list(call.kwargs.items()), call.incoming, call.result])
    return [(v.dtype, v.shape, v.strides, v.data) if isinstance(v, Tensor) else v for v in values]


def _extremes(values: Any, saturates: bool) -> list[float]:
    """Return each tensor's ends. Where a device saturates, its largest value counts as inf."""
    found = []
    for value in leaves(values):
        if isinstance(value, Tensor) and value.data and "float" in value.dtype:
            tensor = to_torch(value)
            wide = tensor if tensor.element_size() > 2 else tensor.float()  # For any torch's CPU.
            low, high = (float(end) for end in wide.aminmax())
            full = saturates and high == torch.finfo(tensor.dtype).max
            found += [low, math.inf if full else high]
    return found


def _figures(element: Element) -> list[float]:
    return [end for t in tensors_in(element) for end in (t.min, t.max) if end is not None]


def _worst(figures: list[float]) -> Literal["", "inf", "nan"]:
    if any(map(math.isnan, figures)):
        return "nan"
    return "inf" if any(map(math.isinf, figures)) else ""


def _given(scalars: list[float], extremes: list[float]) -> Literal["", "constant", "tensor"]:
    return "tensor" if _worst(extremes) else "constant" if _worst(scalars) else ""
