"""One rank's event: what its watch and its captured calls together show of the cause.

An event's `command` is left empty where a capture would tell more. `Events` words it.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from probe_proto import replicas
from probe_server.report.events.origins import (
    BACKWARD,
    FORWARD,
    LEAST_JUMP,
    OPTIMIZER,
    Origin,
    Trace,
    weight,
)
from probe_server.report.summary import Event, Finding, Magnitude
from probe_server.report.tables import printable
from probe_server.report.wording import magnitude

NON_FINITE, SPIKE = KINDS = "non_finite", "spike"
_INPUT = "input"
_PHASES = (_INPUT, FORWARD, BACKWARD, OPTIMIZER)
_REDUCED = "reduced_gradient"
_QUANTITIES = {
    "input": "the input",
    "output": "the output",
    "intermediate": "a value",
    "intermediate_gradient": "a gradient",
    "loss": "the loss",
    "input_gradient": "the gradient of the input",
    "parameter_gradient": "the parameters' gradient",
    _REDUCED: "the gradient over all ranks",
    "parameter": "a parameter",
}
_LONGEST_TRAIL, _LONGEST_NAME = 512, 200
_LARGE_INPUT = 100


@dataclass
class Anomaly:
    """An `Anomaly` of the protocol, safe to keep and show. The names of its fields are stored."""

    step: int
    kind: str
    trail: list[Magnitude]
    first: int
    position: float  # Of the first, as a share of the whole trail.
    source: str = ""
    is_forward_only: bool = False  # In a job that trains.

    @classmethod
    def of(cls, message: Any, trains: bool) -> "Anomaly":
        known = [
            (at, entry)
            for at, entry in enumerate(message.trail)
            if entry.phase in _PHASES and entry.quantity in _QUANTITIES
        ]
        wrong = [n for n, (at, _) in enumerate(known) if at >= message.first]
        if message.kind == NON_FINITE:  # The values may have been too large before that.
            wrong = [n for n in wrong if not math.isfinite(known[n][1].value)] or wrong
        if not wrong:
            return cls(message.step, message.kind, [], 0, 0.0)
        first = wrong[0]
        start = max(min(first - _LONGEST_TRAIL // 2, len(known) - _LONGEST_TRAIL), 0)
        trail = [_magnitude(entry) for _, entry in known[start : start + _LONGEST_TRAIL]]
        source = printable(known[first][1].source[:_LONGEST_NAME])
        is_forward_only = trains and all(
            entry.phase in (_INPUT, FORWARD) and entry.quantity != "loss" for _, entry in known
        )
        position = first / len(known)
        return cls(
            message.step, message.kind, trail, first - start, position, source, is_forward_only
        )

    @property
    def wrong(self) -> Magnitude | None:
        return self.trail[self.first] if self.trail else None

    @property
    def follows_the_loss(self) -> bool:
        """Whether the first that is wrong is the gradient with which the model is entered."""
        if not self.first or self.trail[self.first].quantity != "intermediate_gradient":
            return False
        before = self.trail[self.first - 1]
        return before.phase == BACKWARD and not before.module


def _magnitude(entry: Any) -> Magnitude:
    usual = entry.usual if entry.HasField("usual") else None
    module, parameter = (printable(n[:_LONGEST_NAME]) for n in (entry.module, entry.parameter))
    return Magnitude(entry.phase, module, entry.quantity, entry.value, usual, parameter)


def of_anomaly(rank: int, anomaly: Anomaly, trace: Trace | None) -> Event:
    """Return the event that the watch has seen. `trace` is of that step, if it had calls."""
    event = Event(anomaly.kind, anomaly.step, rank, trail=anomaly.trail, last_step=anomaly.step)
    trace, wrong = trace or Trace(), anomaly.wrong
    if wrong is not None:
        event.phase, event.module, event.source = wrong.phase, wrong.module, anomaly.source
        event.trail_first, event.value, event.usual = anomaly.first, wrong.value, wrong.usual
    origin = (_spike if anomaly.kind == SPIKE else _non_finite)(trace, wrong)
    told = ""
    if wrong and wrong.phase == _INPUT and wrong.quantity == "parameter":
        if origin and origin.step < anomaly.step:
            told = _explain(event, origin, trace, anomaly)
        elif anomaly.step:
            event.command, told = "", "It was there before the step began."
        else:
            event.cause, told = "input", "The model held it before its first step."
    elif wrong and wrong.phase == _INPUT:
        event.cause, told = "input", "The data held it."
        if origin and not origin.cause:
            _name(event, origin)
            told = f"The data held it, and {origin.call} was the first to read it."
        event.phase = _INPUT
    elif origin and (origin.cause or not wrong or wrong.quantity != _REDUCED):
        told = _explain(event, origin, trace, anomaly)
    elif wrong and wrong.quantity == _REDUCED and _own_gradient_was_read(anomaly):
        event.cause, told = (
            "collective",
            "A collective brought it: the rank's own gradients were in order.",
        )
        event.operator = trace.collective.operator if trace.collective else None
        event.command = None if trace.is_whole else ""
    elif trace.is_whole and anomaly.kind == NON_FINITE:
        event.cause = "unseen"
        told = (
            "The step was captured whole, and no call made it: it came from code that is not seen."
        )
    elif trace.is_whole and trace.is_compared:
        told = "The step was captured whole, and no single call made its values jump."
    else:
        event.command = ""
        told = "The call is not known: "
        if trace.is_whole:
            told += "there is no step before this one to compare its calls with."
        else:
            told += "only some" if trace.calls else "none"
            told += " of the step's calls were captured."
    sentences = told, _seen(anomaly, event.step), _hint(anomaly, event)
    event.detail = " ".join(filter(None, sentences))
    return _ordered(event, anomaly)


def of_calls(rank: int, trace: Trace, forward_is_clear: bool) -> Event | None:
    """Return the event in a step whose gradients the watch did not read, if it has one."""

    def counts(origin: Origin) -> bool:
        if not origin.is_harmful or origin.is_absorbed or origin.is_deliberate:
            return False
        if forward_is_clear and BACKWARD not in origin.phases:
            return False
        # Any scaler lets float16 gradients overflow, and not each runs a check that we know.
        is_scaled = origin.call.phase != FORWARD and (trace.has_scaler or origin.dtype == "float16")
        # With no module, the watch never reads gradients, so a sample is all that there will be.
        is_sure = trace.is_whole or (BACKWARD in origin.phases and not origin.in_model)
        return origin.cause == "kernel" or (is_sure and origin.is_result and not is_scaled)

    if (origin := max(filter(counts, trace.origins), key=weight, default=None)) is None:
        return None
    event = Event(NON_FINITE, trace.step, rank, last_step=trace.step)
    anomaly = Anomaly(trace.step, NON_FINITE, [], 0, 0.0)
    if trace.is_whole or origin.cause == "kernel":
        event.detail = _explain(event, origin, trace, anomaly)
    else:
        event.command = ""
        event.detail = (
            f"It was first seen in {origin.call}. The call that made it is not known, and it may "
            "be older: only some calls were captured."
        )
    return _ordered(event, anomaly)


def learn_from(event: Event, later: Event) -> None:
    """Take the call from a later step that went wrong anew at the same place, if it lacks one."""
    is_open = event.cause == "unknown" and not event.operator and later.step > event.step
    if not (is_open and later.cause in ("kernel", "arithmetic")):
        return
    if _first_place(event) is None or _first_place(event) != _first_place(later):
        return
    event.cause, event.operator, event.api = later.cause, later.operator, later.api
    event.phase, event.module, event.source = later.phase, later.module, later.source
    event.detail = (
        f"Step {later.step} went wrong at the same place, and was captured. {later.detail}"
    )
    event.command = None


def learn_from_collectives(
    event: Event, findings: Iterable[Finding], host_of: Callable[[int], str | None]
) -> None:
    """Name a collective that first went wrong in the event's step, where no call made the value."""
    for finding in findings if event.cause in ("collective", "unseen") else ():
        is_collective = finding.across_ranks and finding.operator != replicas.OPERATOR
        ranks = sorted({*event.began_on} & {*finding.ranks})
        if (
            is_collective
            and ranks
            and (finding.status, finding.first_step) == ("error", event.step)
        ):
            event.cause, event.operator, event.api = "collective", finding.operator, finding.api
            event.rank, event.host, event.began_on = ranks[0], host_of(ranks[0]), ranks
            event.source, event.after, event.before = finding.source or None, None, None
            event.detail = f"A collective was wrong there: {finding.operator} has a finding."
            event.command = None
            return


def _first_place(event: Event) -> tuple[object, ...] | None:
    if event.trail_first is None or event.trail_first not in range(len(event.trail)):
        return None
    first = event.trail[event.trail_first]
    return event.began_on[:1], first.phase, first.module, first.quantity


def _non_finite(trace: Trace, wrong: Magnitude | None) -> Origin | None:
    phase = FORWARD if wrong is None or wrong.phase == _INPUT else wrong.phase
    origins = trace.origins
    if not trace.is_whole:
        # Another call may have absorbed the value, or made it first. So take only one that cannot
        # be ordinary, in the very place where the watch saw it begin.
        origins = [
            origin
            for origin in origins
            if (origin.cause == "kernel" or (origin.value is not None and origin.is_harmful))
            and not origin.is_absorbed
            and _lies_at(origin, wrong)
        ]
    # The watch may read a backward pass's gradients only as the optimizer begins, and conversely.
    phases = {BACKWARD, OPTIMIZER} if phase in (BACKWARD, OPTIMIZER) else {phase}
    reaching = [origin for origin in origins if not wrong or phases.intersection(origin.phases)]
    if wrong and phase == FORWARD:
        reaching = [o for o in reaching if o.call.phase == FORWARD or o.step < trace.step]
    reaching = [origin for origin in reaching if origin.is_harmful or _lies_at(origin, wrong)]
    # The phase of a call outside any module is only inferred.
    outside = [o for o in origins if o.is_harmful and not o.is_absorbed and not o.call.module]
    return max(reaching or outside, key=weight, default=None)


def _spike(trace: Trace, wrong: Magnitude | None) -> Origin | None:
    if wrong is None:
        return None
    if not (trace.is_whole and trace.is_compared):
        return trace.enlarged if trace.enlarged and _lies_at(trace.enlarged, wrong) else None
    # A loss may be the square of what jumped, and a sum of many values dilutes it.
    factor = abs(wrong.value / wrong.usual) if wrong.usual else 0.0
    least = max(LEAST_JUMP, factor ** (1 / 3) if math.isfinite(factor) else 0.0)
    phase = FORWARD if wrong.phase == _INPUT else wrong.phase
    jumps = [jump for jump in trace.jumps if jump.jump >= least and jump.call.phase == phase]
    if (
        jump := next((j for j in jumps if _lies_at(j, wrong)), jumps[0] if jumps else None)
    ) is None:
        return None
    # An input that had already jumped leads back to the call that gave it, if there is one.
    while not jump.cause and jump.input_jump >= max(LEAST_JUMP, math.sqrt(jump.jump)):
        earlier = [j for j in trace.jumps if j.number < jump.number]
        earlier = [j for j in earlier if j.jump >= max(LEAST_JUMP, math.sqrt(jump.input_jump))]
        if earlier:
            jump = earlier[-1]
        elif jump.requires_grad and jump.call.phase == FORWARD and trace.update:
            jump = trace.update
            break
        else:
            return jump
    if jump.cause:
        return jump
    sizes = magnitude(jump.value or 0.0), magnitude(jump.usual or 0.0)
    what = "computed values up to {}, against {} in the step before".format(*sizes)
    return replace(jump, cause="arithmetic", what=what)


def _lies_at(origin: Origin, wrong: Magnitude | None) -> bool:
    if wrong is None or origin.call.phase != wrong.phase:
        return False
    # The whole model goes by its class's name, which its parts' paths do not begin with.
    is_model = wrong.module.isidentifier() and wrong.module[0].isupper()
    inside = f"{origin.call.module}.".startswith(f"{wrong.module}.")
    return inside or is_model or not wrong.module


def _explain(event: Event, origin: Origin, trace: Trace, anomaly: Anomaly) -> str:
    """Give the event its cause, and return that in words."""
    call, previous, wrong = origin.call, origin.previous, anomaly.wrong
    if origin.cause:
        _name(event, origin)
        event.cause, event.step = origin.cause, origin.step
        if origin.value is not None:
            event.value, event.usual = origin.value, origin.usual
        if not call.module and anomaly.follows_the_loss:
            event.module = None  # The watch's is only where the value arrived.
        lead = {"kernel": "A kernel was wrong: ", "arithmetic": "The kernel was right, but "}
        text = f"{lead.get(origin.cause, 'The call ')}{call} {origin.what}."
        divides = origin.cause == "arithmetic" and origin.value is None and "div" in call.operator
        if divides and call.phase == OPTIMIZER and origin.dtype == "float16":
            text += " In float16, an eps as small as Adam's 1e-8 is 0."
        return text
    if previous and previous.is_collective:
        _name(event, replace(origin, call=previous))
        event.cause = "collective"
        return f"A collective brought it: after {previous}, {call} read {origin.what}."
    if origin.in_model:  # What enters beside the model's result is a target.
        is_data = not call.module and (wrong is None or wrong.quantity == "loss")
    else:
        is_data = not any(entry.phase == _INPUT for entry in anomaly.trail)
    if origin.from_host or (is_data and call.phase == FORWARD and not origin.requires_grad):
        _name(event, origin)
        event.cause, event.phase = "input", _INPUT
        return f"The data held it: {call} was the first to read {origin.what}."
    event.cause, event.phase, event.step = "unseen", call.phase, origin.step
    event.after, event.before = str(previous) if previous else None, str(call)
    if previous and not event.module and previous.module == call.module:
        event.module = call.module
    place = f"after {previous} and before" if previous else "before"
    text = f"No seen call made it. It appeared {place} {call}, which read {origin.what}."
    if trace.step and not trace.follows_whole and call.phase != BACKWARD:
        event.command = ""
        text += " It may be left from the step before, which was not captured whole."
    return text


def _name(event: Event, origin: Origin) -> None:
    call = origin.call
    same_phase = event.phase == call.phase
    event.operator, event.api, event.source = call.operator, call.api, call.source
    event.phase, event.module = call.phase, call.module or (event.module if same_phase else None)


def _own_gradient_was_read(anomaly: Anomaly) -> bool:
    return any(entry.quantity == "parameter_gradient" for entry in anomaly.trail[: anomaly.first])


def _seen(anomaly: Anomaly, step: int) -> str:
    if (wrong := anomaly.wrong) is None:
        return ""
    what = _QUANTITIES[wrong.quantity]
    if wrong.parameter:
        what = "" if wrong.quantity == "parameter" else "the gradient of "
        what += wrong.parameter + (" over all ranks" if wrong.quantity == _REDUCED else "")
    elif wrong.module:
        what += f" {'of' if what.endswith('put') else 'in'} module {wrong.module}"
    when = "" if step == anomaly.step else f" at step {anomaly.step},"
    text = f"The watch first saw it{when} in {what}: {_against(wrong)}"
    for entry in anomaly.trail[: anomaly.first]:
        if entry.phase == _INPUT and entry.usual and entry.value > _LARGE_INPUT * entry.usual:
            return f"{text}. The step's input was already large: {_against(entry)}."
    return f"{text}."


def _hint(anomaly: Anomaly, event: Event) -> str:
    """Say what the trail's shape shows, where the module's name alone would mislead."""
    if anomaly.is_forward_only:
        return "No loss or gradient of that pass was seen, as in an evaluation."
    if event.cause == "unknown" and anomaly.follows_the_loss:
        return "That is the first gradient after the loss, so the loss's own code may have made it."
    return ""


def _against(entry: Magnitude) -> str:
    usual = "" if entry.usual is None else f", where {magnitude(entry.usual)} is usual"
    return magnitude(entry.value) + usual


def _ordered(event: Event, anomaly: Anomaly) -> Event:
    """Give the event the `order` by which the least among the ranks is where it began."""
    event.module, event.source, event.api = (
        n or None for n in (event.module, event.source, event.api)
    )
    is_shared = anomaly.wrong is not None and anomaly.wrong.quantity in (_REDUCED, "parameter")
    if not anomaly.trail and event.cause == "unknown":
        evidence = 3
    elif event.cause == "collective" or (is_shared and not event.operator):
        evidence = 2
    else:
        evidence = 0 if event.operator and event.phase != _INPUT else 1
    phase = _PHASES.index(event.phase or OPTIMIZER)
    # In a pipeline, only the last stage has a loss, and a stage's input is another's output.
    has_loss = any(entry.quantity == "loss" for entry in anomaly.trail)
    if phase <= 1:
        phase = phase if has_loss or not anomaly.trail else -1 - phase
    elif not has_loss and anomaly.trail:
        phase += len(_PHASES)
    # The anomaly of the step itself has the better trail.
    event.order = [evidence + (event.step < anomaly.step) / 2, phase, round(anomaly.position, 6)]
    return event
