"""A job's events: what each start's anomalies and captured calls show, as they arrive."""

import math
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from probe_proto import indices, replicas
from probe_proto.call import Fate, Gauge
from probe_proto.codec import Label
from probe_proto.collectives import NEEDS_JOIN
from probe_server.report import terminal
from probe_server.report.events import causes, series
from probe_server.report.events.causes import NON_FINITE, SPIKE, Anomaly
from probe_server.report.events.joining import (
    copied,
    covering,
    is_hidden,
    join,
    precedence,
    published,
    told,
)
from probe_server.report.events.origins import Sizes, Trace, Tracer, weight
from probe_server.report.events.series import Series
from probe_server.report.folder import ResultWriter
from probe_server.report.rank_starts import Start
from probe_server.report.summary import Event, RankWatch, Summary, Watch, typed
from probe_server.verdict.outcome import Row, skipped

_EVENT, _SERIES, _EVIDENCE = "event", "series of a start", "evidence of a start"
_UNLISTED, _INVOCATION = "unlisted events", "invocation"
# Of each kind, the first and the latest this many are listed.
_EVENTS_AT_EACH_END = 25
_MOST_ANNOUNCEMENTS = 10  # Of each kind.
_MOST_TRACES, _TRACES_WITH_JUMPS = 64, 8
# The watch tells of an update a step late, and of a scaler's failure after 32 steps.
_LATE_STEPS, _VERY_LATE_STEPS = 2, 40
# An agent that has sent no reading for so long after a step, and two steps more, has no watch.
_WATCH_MICROSECONDS = 10_000_000
_MOST_STARTS_COMPARED = 16
_FEW_RANKS = 8
_LONGEST_INVOCATION = 3500
_NOT_CAPTURED = (
    Fate.REPEAT, Fate.OVER_BUDGET, Fate.SERVER_BEHIND, Fate.RING_FULL, Fate.OUT_OF_SCOPE,
)  # fmt: skip
_NO_READING = "the agent sent no reading"
_PLACEHOLDER = "--server HOST --tls-path DIR -- COMMAND"
_NONE = Series()


@dataclass
class _Evidence:
    """What a start's events are yet to be made from. The names of its fields are stored."""

    tracer: Tracer = field(default_factory=Tracer)
    # The steps that have ended and that the watch has not told of, with the job's time at the end.
    traces: list[tuple[Trace, int]] = field(default_factory=list)
    settled: list[Trace] = field(default_factory=list)  # Kept for an anomaly that comes late.
    waiting: list[Anomaly] = field(default_factory=list)  # For the end of the step under way.
    read_early: list[bool] = field(default_factory=list)  # Its forward and backward, by the watch.
    ongoing: dict[str, int] = field(default_factory=dict)  # By kind, the last step that was wrong.


class Events:
    """One job's events and series. The job calls it on the event loop, in each stream's order."""

    def __init__(
        self,
        store: ResultWriter,
        starts: Mapping[str, Start],
        host_of: Callable[[int], str | None],
        say: Callable[[str], None],
        resumed: bool = False,
    ) -> None:
        def load(kind: str, of: Any) -> dict[str, Any]:
            return {key: typed(of, v) for key, v in store.load(kind).items()} if resumed else {}

        self._store, self._starts, self._host_of, self._say = store, starts, host_of, say
        self._events: list[Event] = list(load(_EVENT, Event).values())
        self._series: dict[str, Series] = load(_SERIES, Series)
        self._evidence: dict[str, _Evidence] = load(_EVIDENCE, _Evidence)
        self._unlisted: list[int] | None = load(_UNLISTED, list[int]).get("")
        self._invocation: str = load(_INVOCATION, str).get("", "")
        self._sizes: dict[str, Sizes] = {}
        self._announced: Counter[str] = Counter()

    def begin(self, hello: Any) -> None:
        text = shlex.join(hello.invocation)
        if not self._invocation and 0 < len(text) <= _LONGEST_INVOCATION and text.isprintable():
            self._invocation = text
            self._store.put(_INVOCATION, "", text)

    def add_call(self, start: str, label: Label, rows: list[Row]) -> None:
        if rows[0].rerun:
            return
        tracer = self._changing(start).tracer
        if tracer.trace and tracer.trace.step != label.site.step:
            self._end_trace(start, is_whole=False)
        if tracer.trace is None:
            may_compare = self._starts[start].coverage == "all" or tracer.last_whole_step
            if may_compare and len(self._sizes) < _MOST_STARTS_COMPARED:
                self._sizes.setdefault(start, Sizes())
            tracer.begin_step(label.site.step, self._sizes.get(start))
        tracer.add(label, rows, self._sizes.get(start))

    def add_part(self, start: str, label: Label) -> None:
        """Take a part in its place among the calls, which is long before it has a verdict."""
        if label.operator != replicas.OPERATOR:
            self.add_call(start, label, skipped(NEEDS_JOIN))
        elif trace := self._changing(start).tracer.trace:
            trace.calls += 1

    def end_step(self, start: str, step: int, tally: Mapping[str, int]) -> None:
        """Call this before the start's account takes the new tally."""
        evidence, before = self._evidence.get(start), self._starts[start].tally
        if evidence is None or (trace := evidence.tracer.trace) is None:
            return

        def since(key: Fate) -> int:
            return tally.get(key, 0) - before.get(key, 0)

        all_came = trace.step == step and since(Fate.TAKEN) == trace.calls
        partial = tally.get(Gauge.PARTIAL_STEPS, 0) or any(map(since, _NOT_CAPTURED))
        self._end_trace(
            start, all_came and not partial, now := tally.get(Gauge.JOB_MICROSECONDS, 0)
        )
        for earlier, ended in list(evidence.traces) if start not in self._series else ():
            if now - ended > _WATCH_MICROSECONDS and step > earlier.step + 1:
                self._settle(start, earlier.step)

    def add_watch(self, start: str, watch: Any) -> None:
        """Take a `Watch` that `series.validate` has passed."""
        evidence, read = self._changing(start), self._series.setdefault(start, Series())
        anomalies = [anomaly for anomaly in watch.anomalies if anomaly.kind in causes.KINDS]
        parts = [(a.step, False, a) for a in anomalies] + [
            (r.step, True, r) for r in watch.readings
        ]
        for step, is_reading, part in sorted(parts, key=lambda part: part[:2]):
            self._settle(start, step - 1)
            if is_reading:
                read.add(part)
                self._note_reading(start, evidence, part)
            else:
                read.has_anomaly = True
                self._note_anomaly(start, evidence, Anomaly.of(part, read.trains))
        read.note_totals(watch)
        read.thin(series.points_allowed(max(len(self._series), self._starts[start].world_size)))
        self._store.put(_SERIES, start, read)

    def end(self, start: str) -> None:
        """Make the events that were waiting for more of a stream."""
        self._sizes.pop(start, None)
        if evidence := self._evidence.get(start):
            if evidence.tracer.trace:
                self._end_trace(start, is_whole=False)
            self._settle(start, math.inf)

    def explained(self, summary: Summary) -> Summary:
        """Return the summary with its events and series."""
        known = list(map(copied, self._events))
        for start, evidence in self._evidence.items():
            for anomaly in evidence.waiting:  # Its step may never end.
                event = causes.of_anomaly(self._starts[start].rank, anomaly, evidence.tracer.trace)
                join(known, self._placed(event))
        for event in known:
            causes.learn_from_collectives(event, summary.findings, self._host_of)
        events = list(map(self._with_command, published(known)))
        return replace(summary, events=events, watch=Watch(self._ranks(), self._unlisted))

    # One start's evidence.

    def _changing(self, start: str) -> _Evidence:
        if (evidence := self._evidence.get(start)) is None:
            evidence = self._evidence[start] = _Evidence()
        self._store.put(_EVIDENCE, start, evidence)
        return evidence

    def _end_trace(self, start: str, is_whole: bool, now: int = 0) -> None:
        evidence = self._changing(start)
        trace = evidence.tracer.end_step(is_whole)
        waiting, evidence.waiting = evidence.waiting, []
        for anomaly in waiting:
            self._add(causes.of_anomaly(self._starts[start].rank, anomaly, trace))
        read, evidence.read_early = evidence.read_early, []
        if trace.is_whole or trace.origins or trace.enlarged or not read:
            evidence.traces.append((trace, now))
        if read:
            self._settle(start, trace.step, *read)
        for older, _ in evidence.traces[:-_TRACES_WITH_JUMPS]:
            older.jumps, older.update, older.is_compared = [], None, False
        if len(evidence.traces) > _MOST_TRACES:
            self._settle(start, evidence.traces[0][0].step)

    def _settle(
        self, start: str, step: float, forward_read: bool = False, backward_read: bool = False
    ) -> None:
        """Judge the steps up to `step` by their calls, as far as the watch has not read them."""
        evidence = self._evidence[start]
        if not (due := [trace for trace, _ in evidence.traces if trace.step <= step]):
            return
        evidence.traces = [pair for pair in evidence.traces if pair[0].step > step]
        self._store.put(_EVIDENCE, start, evidence)
        rank, ongoing = self._starts[start].rank, evidence.ongoing
        evidence.settled = _worth_keeping([*evidence.settled, *due])
        for trace in due:
            if backward_read or ongoing.get(NON_FINITE, -1) >= trace.step:
                continue
            if event := causes.of_calls(rank, trace, forward_read):
                if not self._goes_on(rank, evidence, NON_FINITE, trace.step):
                    self._add(event)
            elif trace.is_whole and not any(origin.is_harmful for origin in trace.origins):
                ongoing.pop(NON_FINITE, None)

    def _note_anomaly(self, start: str, evidence: _Evidence, anomaly: Anomaly) -> None:
        rank, under_way = self._starts[start].rank, evidence.tracer.trace
        self._goes_on(rank, evidence, anomaly.kind, anomaly.step)
        if under_way and under_way.step == anomaly.step and len(evidence.waiting) < 2:
            evidence.waiting.append(anomaly)
        else:
            traces = [*evidence.settled, *(trace for trace, _ in evidence.traces)]
            trace = next((trace for trace in traces if trace.step == anomaly.step), None)
            self._add(causes.of_anomaly(rank, anomaly, trace))

    def _note_reading(self, start: str, evidence: _Evidence, reading: Any) -> None:
        step, ongoing = reading.step, evidence.ongoing
        forward = reading.HasField("loss") or reading.HasField("output")
        backward = reading.HasField("gradient_norm") or reading.overflow_expected
        if ongoing.get(SPIKE, step) < step:
            del ongoing[SPIKE]
        norm = 0.0 if reading.overflow_expected else reading.gradient_norm
        is_wrong = not all(map(math.isfinite, (reading.loss, norm, reading.output)))
        if NON_FINITE not in ongoing and is_wrong:  # An agent sends only so many anomalies.
            self._note_anomaly(start, evidence, Anomaly(step, NON_FINITE, [], 0, 0.0))
        elif ongoing.get(NON_FINITE, step) < step:
            if is_wrong or not math.isfinite(reading.gradient_norm):
                self._goes_on(self._starts[start].rank, evidence, NON_FINITE, step)
            elif forward or backward:
                del ongoing[NON_FINITE]
        if evidence.tracer.trace and evidence.tracer.trace.step == step:
            evidence.read_early = [forward, backward]
        self._settle(start, step, forward, backward)

    def _goes_on(self, rank: int, evidence: _Evidence, kind: str, step: int) -> bool:
        """Note a step that is wrong. Return whether it only prolongs the rank's last event."""
        last = evidence.ongoing.get(kind)
        evidence.ongoing[kind] = max(step, last or 0)
        if last is None or step <= last:
            return False
        for event in self._events:
            if event.kind == kind and event.step <= last <= event.last_step < step:
                self._add(Event(kind, last, rank, last_step=step, order=[math.inf]))
                break
        return True

    # The job's events.

    def _placed(self, event: Event) -> Event:
        rank = event.rank or 0
        event.host, event.ranks, event.began_on = self._host_of(rank), [rank], [rank]
        return event

    def _add(self, event: Event) -> None:
        known = {_key(other): (other.order, other.cause) for other in self._events}
        joined, replaced = join(self._events, self._placed(event))
        for old in replaced:
            self._store.put(_EVENT, _key(old), None)
        self._store.put(_EVENT, _key(joined), joined)
        same_kind = sorted((e for e in self._events if e.kind == event.kind), key=precedence)
        if len(same_kind) > 2 * _EVENTS_AT_EACH_END:
            self._events.remove(dropped := same_kind[_EVENTS_AT_EACH_END])
            self._store.put(_EVENT, _key(dropped), None)
            self._unlisted = covering(self._unlisted, [dropped.step, dropped.last_step])
            self._store.put(_UNLISTED, "", self._unlisted)
        is_news = known.get(_key(joined)) != (joined.order, joined.cause)
        if is_news and self._announced[event.kind] < _MOST_ANNOUNCEMENTS:
            self._announced[event.kind] += 1
            if not is_hidden(joined, self._events):
                title = "event, traced further" if replaced else "event"
                self._say(terminal.event_text(self._with_command(told(joined)), title))

    def _with_command(self, event: Event) -> Event:
        """The step before is captured too: it may have left the value, and spikes need it."""
        if event.command is None:
            return event
        steps = indices.Indices(((max(event.step - 1, 0), event.step),))
        flags = f"--coverage all --steps {steps}"
        if event.cause != "collective" and len(self._starts) > _FEW_RANKS:
            chosen = indices.spans_of(event.began_on[:_FEW_RANKS])
            flags += f" --ranks {indices.Indices(tuple(chosen))}"
        return replace(event, command=f"probe-agent {flags} {self._invocation or _PLACEHOLDER}")

    def _ranks(self) -> dict[str, RankWatch]:
        """Each process of a rank counts steps from 0, so only one's readings can be shown."""
        by_rank: dict[int, list[tuple[Start, Series]]] = {}
        for name, start in self._starts.items():
            if not start.withdrawn:
                by_rank.setdefault(start.rank, []).append((start, self._series.get(name, _NONE)))
        ranks, limit = {}, series.points_allowed(len(self._series))
        for rank, starts in sorted(by_rank.items()):
            unwatched, partly = Counter[str](), Counter[str]()
            for start, read in starts:
                unwatched.update(read.unwatched)
                partly.update(read.partly)
                rest = start.steps_run - read.watched - sum(read.unwatched.values())
                if start.finished and rest > 0:
                    unwatched[_NO_READING] += rest
            shown = max((read for _, read in starts), key=lambda s: (s.has_anomaly, s.watched))
            shown.thin(limit)
            watched = sum(read.watched for _, read in starts)
            ranks[str(rank)] = replace(
                shown.snapshot(), watched=watched, unwatched={**unwatched}, partly={**partly}
            )
        return ranks


def merged(summaries: Iterable[Summary]) -> dict[str, Any]:
    """Return `events` and `watch` for the summaries of several servers of one job."""
    events: list[Event] = []
    ranks: dict[str, RankWatch] = {}
    unlisted = None
    for summary in summaries:
        for event in map(copied, summary.events):
            event.began_on = event.began_on or ([] if event.rank is None else [event.rank])
            event.last_step = max(event.step, event.last_step)
            join(events, event)
        for rank, read in summary.watch.ranks.items():
            ranks[rank] = max(ranks.get(rank, read), read, key=lambda read: read.watched)
        if summary.watch.unlisted_events:
            unlisted = covering(unlisted, summary.watch.unlisted_events)
    ordered = sorted(ranks.items(), key=lambda item: (len(item[0]), item[0]))
    return {"events": published(events), "watch": Watch(dict(ordered), unlisted)}


def _worth_keeping(traces: list[Trace]) -> list[Trace]:
    """Keep the latest steps, and of earlier ones only a bad value that nothing absorbed."""
    now = traces[-1].step
    old = [t for t in traces[:-_LATE_STEPS] if t.origins and now - t.step < _VERY_LATE_STEPS]
    for trace in old:
        trace.origins, trace.jumps, trace.is_compared = [max(trace.origins, key=weight)], [], False
    old = [t for t in old if t.origins[0].is_harmful and not t.origins[0].is_absorbed]
    return [*old[-_VERY_LATE_STEPS:], *traces[-_LATE_STEPS:]]


def _key(event: Event) -> str:
    return f"{event.kind} {event.step}"
