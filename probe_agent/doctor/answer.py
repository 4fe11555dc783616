"""What the doctor says of its exercises and their verdicts, and its exit status."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from probe_agent.doctor.record import Device, Outcome, Record, Run
from probe_proto.command_line import Exit


class Line(NamedTuple):
    state: str  # ok, note, warning, FAULT or PROBLEM
    text: str


def answer(record: Record, heard: Mapping[str, Any]) -> tuple[list[Line], Exit]:
    """`heard` is the sidecar's outcome file. The last line is the answer."""
    lines = [*_exercises(record.runs), *_skips(heard)]
    incomplete = any(line.state == "PROBLEM" for line in lines)
    for state, key in ("warning", "warnings"), ("FAULT", "errors"):
        lines += [Line(state, f"{name}: {text}") for name, text in sorted(heard[key].items())]
    counts = heard["counts"]
    totals = "check: " + ", ".join(f"{count:,} {status}" for status, count in counts.items())
    if left := sum(run.outcome not in (Outcome.RAN, Outcome.FORWARD_ONLY) for run in record.runs):
        totals += f"; {left} of the {len(record.runs)} exercises were not checked"
    if counts["error"]:
        last = Line("FAULT", f"{totals}. The way works, and this device has the faults above")
        return [*lines, last], Exit.FAULT
    if incomplete or not heard["complete"] or not counts["pass"]:
        where = "the lines above" if incomplete else "the server's output"
        last = Line("PROBLEM", f"{totals}, and it is incomplete; see {where}")
        return [*lines, last], Exit.INCOMPLETE
    return [*lines, Line("ok", totals)], Exit.NO_FAULT


def device_lines(device: Device) -> Iterator[Line]:
    facts = [device.chip] if device.chip else []
    if device.type == "npu":
        facts.append(f"CANN {device.versions.get('cann', 'of unknown version')}")
    if driver := device.versions.get("driver"):
        facts.append(f"driver {driver}")
    facts += [f"{name}={value}" for name, value in device.switches.items()]
    yield Line("ok", f"device: {device.type} ({', '.join(facts)})")
    if device.type == "cpu":
        yield Line("note", "no accelerator was found, so the CPU's kernels are checked")


def _exercises(runs: Sequence[Run]) -> Iterator[Line]:
    """What a device lacks, no job can call. But every device has the general layers."""
    worked = {run.exercise for run in runs if run.outcome is not Outcome.UNSUPPORTED}
    alike: dict[tuple[str, Outcome], list[Run]] = defaultdict(list)
    for run in runs:
        alike[run.exercise, run.outcome].append(run)
    for (name, outcome), (first, *others) in alike.items():
        what = f"{name} in {', '.join(run.dtype for run in (first, *others))}"
        if outcome is Outcome.ABSENT:
            yield Line("note", f"this build of torch_npu has no {name.split()[0]}")
        elif outcome is Outcome.FORWARD_ONLY:
            yield Line("note", f"this build of torch_npu has no backward for {name}")
        elif outcome is Outcome.UNSUPPORTED:
            state = "note" if first.fused or name in worked else "PROBLEM"
            yield Line(state, f"the device cannot run {what}: {first.cause}")
        elif outcome is Outcome.FAILED:
            yield Line("PROBLEM", f"{what} failed: {first.cause}")
        elif outcome is Outcome.UNSEEN:
            yield Line("PROBLEM", f"{what} ran, but the agent saw no kernel of its {first.cause}")
    if unreached := sum(run.outcome is Outcome.NOT_REACHED for run in runs):
        yield Line("PROBLEM", f"{unreached} exercises were not reached after that failure")


def _skips(heard: Mapping[str, Any]) -> Iterator[Line]:
    skipped = (entry for entry in heard["verdicts"] if entry["status"] == "SKIP")
    reasons = sorted({(entry["operator"], entry["message"]) for entry in skipped})
    for operator, reason in reasons:
        yield Line("PROBLEM", f"{operator} was skipped: {reason}")
    if heard["counts"]["skip"] and not reasons:
        yield Line(
            "PROBLEM",
            "calls were skipped, and this server does not say which; see its details file, or "
            "install this release on it",
        )
