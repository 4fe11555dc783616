"""The searchable table: its frame, and the data from which table.js fills it."""

import json

from probe_server.report.page import wording
from probe_server.report.page.details import STATUSES, plain
from probe_server.report.page.digest import Digest, Group
from probe_server.report.page.markup import Html, note, tag
from probe_server.report.page.wording import cut, several

_HEADERS = ("Verdict", "Operator and place", "Worst output", "Steps", "Outputs", "Error/Allowed")


def render(digest: Digest) -> Html | None:
    if not digest.groups:
        return None
    groups = sorted(digest.groups.values(), key=lambda g: (-g.worst.severity, -g.worst.ratio))
    present = sorted({group.worst.severity for group in groups}, reverse=True)
    options = [tag("option", STATUSES[severity].value) for severity in present]
    headers = [tag("th.figure" if i > 2 else "th", text) for i, text in enumerate(_HEADERS)]
    interactive = tag(
        "div",
        tag(
            "div.controls",
            Html('<input id="search" type="search" aria-label="Search" autocomplete="off" '
                 'placeholder="Operator, module, source, dtype…">'),
            tag("select", tag("option", "All verdicts", value=""), *options, id="only",
                aria_label="Verdict"),
        ),
        tag("table.verdicts", tag("thead", tag("tr", *headers)), id="rows"),
        tag(
            "div.controls",
            tag("p.note", id="shown", aria_live="polite"),
            tag("button", "Show more", id="more", type="button"),
        ),
        id="interactive",
        hidden="",
    )  # fmt: skip
    outputs = several(sum(group.count for group in groups), "output")
    return tag(
        "section",
        tag("h2", "Verdicts"),
        tag(
            "div.panel",
            note(
                f"{outputs}, grouped by verdict, operator, module and source line. A row shows "
                "the worst of its group, and the details files hold every one."
            ),
            _left_out(digest),
            tag("noscript", note("This table needs JavaScript.")),
            interactive,
        ),
        tag("script", _data(groups), type="application/json", id="data"),
        id="verdicts",
    )


def _left_out(digest: Digest) -> Html | None:
    counts = zip(STATUSES, digest.ungrouped, strict=True)
    parts = [f"{count:,} {status.value}" for status, count in counts if count]
    if not parts:
        return None
    return tag(
        "p.gaps",
        f"To keep the page small, the table leaves out {several(sum(digest.ungrouped), 'output')}: "
        f"{', '.join(reversed(parts))}. The counts and charts above include them.",
    )


def _data(groups: list[Group]) -> Html:
    """Each text is stored once, and a row is a list of indices."""
    texts: dict[str, int] = {}
    rows = [[texts.setdefault(text, len(texts)) for text in _cells(group)] for group in groups]
    data = json.dumps(
        {"texts": list(texts), "rows": rows}, ensure_ascii=False, separators=(",", ":")
    )
    return Html(data.replace("<", "\\u003c"))  # No text can then end the script element.


def _cells(group: Group) -> list[str]:
    """In the order of FIELDS in table.js."""
    worst = group.worst
    texts = (worst.operator, worst.module, worst.source, worst.name, worst.dtype, worst.shape)
    rank = "" if worst.rank is None else f", rank {worst.rank}"
    return [
        STATUSES[worst.severity].value,
        *(cut(plain(text)) for text in texts),
        cut(plain(worst.message), 400),
        f"step {worst.step}{rank}",
        wording.span(group.first_step, group.last_step),
        f"{group.count:,}",
        wording.ratio(worst.ratio),
    ]
