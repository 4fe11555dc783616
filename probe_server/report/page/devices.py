"""A card for each device whose errors its peers do not share."""

from collections.abc import Sequence

from probe_server.report import wording
from probe_server.report.page.charts import percent
from probe_server.report.page.markup import Html, code, facts, join, note, sentence, tag
from probe_server.report.summary import Summary, SuspectDevice
from probe_server.report.wording import cut

_MAX_CARDS = 20
_MOST_OPERATORS = 8
_REPEATS = {True: "yes, on the same inputs", False: "no, the same inputs gave another result"}


def render(summary: Summary) -> Html | None:
    if not (devices := summary.suspect_devices):
        return None
    numbers = {finding.operator: n for n, finding in enumerate(summary.findings[:_MAX_CARDS], 1)}
    rest = wording.numbers(device.rank for device in devices[_MAX_CARDS:])
    return tag(
        "section",
        tag("h2", "Suspect devices"),
        *(_card(device, numbers) for device in devices[:_MAX_CARDS]),
        rest and note(f"The devices of rank {rest} are suspect too; see summary.json."),
        id="devices",
    )


def _card(device: SuspectDevice, finding_numbers: dict[str, int]) -> Html:
    name = join(
        f"Rank {device.rank}",
        device.device and join(": ", code(cut(device.device))),
        device.host and join(" on ", code(cut(device.host))),
    )
    operators = [
        tag("div", tag("a", code(cut(o)), href=f"#finding-{finding_numbers[o]}"))
        if o in finding_numbers
        else tag("div", code(cut(o)))
        for o in device.operators[:_MOST_OPERATORS]
    ]
    if (rest := len(device.operators) - len(operators)) > 0:
        operators.append(note(f"and {rest:,} more"))
    trials = (device.trials_wrong, device.trials), (device.peers_trials_wrong, device.peers_trials)
    calls = (device.errors, device.checked), (device.peers_errors, device.peers_checked)
    most = max(errors / max(checked, 1) for errors, checked in (*trials, *calls))
    known = [
        ("Like inputs", _compared(trials, most) if device.trials else None),
        ("Job's calls", _compared(calls, most)),
        ("Repeats", "not known" if device.repeats is None else _REPEATS[device.repeats]),
        ("Wrong in", join(*operators)),
    ]
    return tag(
        "article.finding.device.error",
        tag("header", tag("span.badge", "suspect"), tag("h3", name)),
        tag("p.message", sentence(cut(device.message, 1500))) if device.message else None,
        tag("div.evidence", facts(known)),
    )


def _compared(tallies: Sequence[tuple[int, int]], most: float) -> Html:
    """Show the errors and the calls of a device and its peers. The rate `most` fills a bar."""
    lines = []
    for who, (errors, checked) in zip(("this device", "its peers"), tallies, strict=True):
        rate = errors / max(checked, 1)
        bar = tag(
            "svg.bar.rate",
            tag("rect.not_sampled", width="100%", height=8),
            tag("rect.error", width=percent(rate / most), height=8) if rate > 0 else None,
            height=8,
            aria_hidden="true",
        )
        share = f" ({wording.percent(rate)})" if errors else ""
        lines.append(
            tag("div.rated", tag("span", f"{who}: {errors:,} wrong of {checked:,}{share}"), bar)
        )
    return join(*lines)
