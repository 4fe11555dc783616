"""Joins the ranks' events into the job's, and gives each its message."""

from bisect import bisect_left
from dataclasses import replace

from probe_proto import indices
from probe_server.report.events import causes
from probe_server.report.events.causes import NON_FINITE, SPIKE
from probe_server.report.summary import Event
from probe_server.report.tables import printable
from probe_server.report.wording import named


def join(events: list[Event], new: Event) -> tuple[Event, list[Event]]:
    """Make one event of `new` and those whose steps it touches. Return it, and those."""
    touched = [
        event
        for event in events
        if event.kind == new.kind
        and event.step - 1 <= new.last_step
        and new.step <= event.last_step + 1
    ]
    first = min([*touched, new], key=lambda event: (precedence(event), event.began_on[:1]))
    for other in [*touched, new]:
        if other is not first:
            causes.learn_from(first, other)
            first.last_step = max(first.last_step, other.last_step)
            first.ranks = _united(first.ranks, other.ranks)
            if precedence(other) == precedence(first):
                first.began_on = _united(first.began_on, other.began_on)
    events[:] = [event for event in events if all(event is not old for old in touched)] + [first]
    return first, touched


def _united(some: list[int], others: list[int]) -> list[int]:
    """Add the shorter list to the longer, so that each of many ranks costs little."""
    longer, shorter = (some, others) if len(some) >= len(others) else (others, some)
    for rank in shorter:
        at = bisect_left(longer, rank)
        if longer[at : at + 1] != [rank]:
            longer.insert(at, rank)
    return longer


def precedence(event: Event) -> tuple[int, list[float]]:
    return event.step, event.order


def covering(span: list[int] | None, other: list[int]) -> list[int]:
    return [min([*other, *(span or ())]), max([*other, *(span or ())])]


def is_hidden(event: Event, events: list[Event]) -> bool:
    """A spike in a step that has a NaN or an infinity is a part of that story."""
    others = (other for other in events if other.kind == NON_FINITE)
    return event.kind == SPIKE and any(e.step <= event.step <= e.last_step for e in others)


def published(events: list[Event]) -> list[Event]:
    return [told(e) for e in sorted(events, key=precedence) if not is_hidden(e, events)]


def copied(event: Event) -> Event:
    return replace(event, ranks=[*event.ranks], began_on=[*event.began_on])


def told(event: Event) -> Event:
    """Return a copy with its message. Ranks that saw it alike leave open where it began."""
    event = copied(event)
    began = named("rank", indices.spans_of(event.began_on))
    if event.began_on[1:] and event.cause in ("unknown", "unseen", "collective"):
        event.rank, event.host, began = None, None, f"{began} alike"
    elif event.host and not event.began_on[1:]:
        began += f" ({event.host})"
    what = "A spike" if event.kind == SPIKE else "A NaN or infinity"
    verb = "arrived" if event.cause == "collective" else "began"
    phase = {"input": "the input", "optimizer": "the optimizer"}.get(event.phase or "")
    place = f", in {phase or f'the {event.phase} pass'}" if event.phase else ""
    if event.module:
        place += f" {'for' if event.phase == 'optimizer' else 'of'} module {event.module}"
    sentences = [f"{what} {verb} at step {event.step} on {began}{place}.", event.detail]
    spread = []
    if others := sorted({*event.ranks} - {*event.began_on}):
        spread.append(f"reached {named('rank', indices.spans_of(others))}")
    if event.last_step > event.step:
        spread.append(f"was last seen at step {event.last_step}")
    if spread:
        sentences.append(f"It {' and '.join(spread)}.")
    event.message = printable(" ".join(filter(None, sentences)))
    return event
