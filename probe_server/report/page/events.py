"""What went wrong in the job's own numbers, with which the page opens if there is any."""

from probe_server.report import wording
from probe_server.report.answer import Answer
from probe_server.report.page import curves, trail
from probe_server.report.page.answer import LOOKS
from probe_server.report.page.markup import Html, code, facts, folded, join, note, sentence, tag
from probe_server.report.summary import Event, Summary
from probe_server.report.wording import cut, several

_MOST_OTHERS = 20
_MOST_TRAILS = 3  # Of the other events.
_CAUSES = {
    "kernel": "A kernel was wrong",
    "arithmetic": "The job's own arithmetic made it, in a kernel that was right",
    "input": "The input held it",
    "collective": "A collective brought it",
    "unseen": "No call that was seen made it",
}


def render(summary: Summary, answer: Answer) -> Html | None:
    if not (event := summary.leading_event):
        return None
    others = [other for other in summary.events if other is not event]
    links = [(f"span.badge.{LOOKS[answer.status][0]}", "Kernels", answer.of_kernels, "#answer")]
    if devices := len(summary.suspect_devices):
        links.append(
            ("span.badge.error", "Devices", several(devices, "suspect device"), "#devices")
        )
    if others:
        text = f"{several(len(others), 'other event')}, from step {others[0].step}"
        links.append(("span.badge.warning", "Also", text, "#other-events"))
    index = (tag("li", tag(b, word), tag("a", text, href=to)) for b, word, text, to in links)
    opening = tag(
        "div.answer.story.error" if event.kind == "non_finite" else "div.answer.story.warning",
        tag("p.label", "Event"),
        tag("h1", event.title, _where(event, len(summary.ranks) > 1 or len(event.ranks) > 1)),
        tag("p.cause", _cause(event)),
        tag("p.lead", sentence(cut(event.message, 1500))) if event.message else None,
        _command(event),
        tag("ul.suspects", *index),
    )
    panel = tag(
        "div.panel",
        curves.render(summary, event),
        trail.render(event),
        _details(event),
    )
    return tag("section", opening, panel, _others(others), id="event")


def _where(event: Event, has_peers: bool) -> Html:
    rank = f" on rank {event.rank}" if has_peers and event.rank is not None else ""
    if event.cause == "input" or not event.module:
        return join(rank)
    numbered = event.module[0].isdigit()  # As the children of a `Sequential` are.
    return join(rank, ", in module " if numbered else ", in ", code(cut(event.module, 100)))


def _cause(event: Event) -> Html:
    made_it = event.operator if event.cause in ("kernel", "arithmetic", "collective") else None
    call = made_it and join(": ", code(cut(made_it)))
    return join(_CAUSES.get(event.cause, "The cause is not known"), call or ".")


def _details(event: Event) -> Html:
    began = event.began_on or ([] if event.rank is None else [event.rank])
    host = f", {cut(event.host)}" if event.host and len(began) == 1 else ""
    spread = set(event.ranks) - set(began)
    known = facts(
        [
            ("Began on", f"{_ranks(began)}{host}" if began else None),
            ("Reached", _ranks(event.ranks) if spread else None),
            ("Last seen", f"step {event.last_step}" if event.last_step > event.step else None),
            ("Phase", cut(event.phase or "")),
            ("Module", event.module and code(cut(event.module))),
            ("Call", event.operator and code(cut(event.operator))),
            ("Source", event.source and code(cut(event.source))),
        ]
    )
    return tag("div.origin", known)


def _command(event: Event) -> Html | None:
    if not event.command:
        return None
    return tag(
        "div.capture", note("To find the call, capture that step:"), tag("pre", event.command)
    )


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {wording.numbers(ranks)}"


def _others(events: list[Event]) -> Html | None:
    if not events:
        return None
    items = [
        tag(
            "li",
            tag("strong", event.title),
            tag("p", sentence(cut(event.message, 1500))) if event.message else None,
            folded(
                "Details",
                trail.render(event) if at < _MOST_TRAILS else None,
                _details(event),
                _command(event),
            ),
        )
        for at, event in enumerate(events[:_MOST_OTHERS])
    ]
    rest = len(events) - len(items)
    return tag(
        "div.panel",
        tag("h4", "Other events"),
        tag("ul.events", *items),
        note(f"{rest:,} more are left out here; see summary.json.") if rest else None,
        id="other-events",
    )
