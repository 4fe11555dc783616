"""Reads the collectives that were chosen, and sends their parts."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from probe_agent.online.gaps import Unreadable
from probe_agent.online.task import OnlineTask
from probe_agent.pytorch import compat
from probe_agent.pytorch.hooks.labels import Places
from probe_agent.pytorch.online.collectives import c10d
from probe_agent.pytorch.online.collectives.checksums import Reader, own_arithmetic
from probe_agent.pytorch.online.collectives.choice import Choice
from probe_agent.pytorch.online.collectives.flights import Flight
from probe_agent.pytorch.online.collectives.parts import PartReader
from probe_agent.pytorch.online.collectives.series import Series
from probe_agent.pytorch.online.downloads import DEVICE_TYPES
from probe_agent.pytorch.online.pending_calls import new_download, send_later
from probe_proto.call import Call, Site
from probe_proto.collectives import NEEDS_JOIN, SAME_FOR_ALL, Kind, Part, combine

_MOST_KINDS = 64  # Of calls in a series, whose last results are remembered.


class PartSender:
    """The way of a part, from before the launch up to the sidecar."""

    def __init__(self, task: OnlineTask, choice: Choice, note_pending: Callable[[], None]) -> None:
        """`note_pending` is called when a part waits for its copies from a device."""
        self._task = task
        self._choice = choice
        self._note_pending = note_pending
        self._places = Places(enclosing=bool(task.settings.scope or task.settings.names))
        self._numbers = itertools.count()

    def site(self, name: str) -> tuple[Site, tuple[str, ...]]:
        """Return a site whose API name no other call has, and the modules around it."""
        place, backward = self._places.here(), compat.current_graph_task() != -1
        api = f"Distributed.{name}.{next(self._numbers)}"
        return Site(self._task.step, api, backward, place.module, place.source), place.modules

    def new_reader(self, flight: Flight) -> Reader:
        """Count a check of a chosen call, and return what reads its device."""
        self._choice.note_check(flight.turn.series)
        place = flight.place
        return Reader(place, new_download(self._task) if place.type in DEVICE_TYPES else None)

    def begin(self, flight: Flight) -> None:
        """Read what a chosen collective is about to send."""
        part = flight.part
        flight.reader = PartReader(part, flight.transfer, self.new_reader(flight))
        with self._reading(flight):
            if flight.transfer.reduction is not None:
                part.reduction, part.factor = c10d.reduction_of(flight.transfer.reduction)
            flight.reader.read_inputs(flight.transfer)

    def read_result(self, flight: Flight, is_late: bool = False) -> None:
        """Read what it has received, if it was chosen, and send its part."""
        if flight.reader is None or flight.is_reported:
            return
        flight.part.read_late = is_late
        if not flight.part.unread:
            with self._reading(flight):
                flight.reader.read_result(flight.transfer)
        if flight.awaits_use:
            flight.note_versions()
        else:
            self.send(flight)

    def read_at_use(self, flight: Flight) -> None:
        if flight.reader and not (flight.part.unread or flight.was_written()):
            with self._reading(flight):
                flight.reader.read_at_use(flight.transfer)
        self.send(flight)

    def give_up(self, flight: Flight, reason: str) -> None:
        """Send its part with no result. What it sent may still serve the other ranks' verdicts."""
        if flight.reader is not None:
            flight.part.unread = flight.part.unread or (reason if flight.received else "")
            self.send(flight)

    def send(self, flight: Flight) -> None:
        task, reader, began = self._task, flight.reader, time.thread_time()
        turn, download = flight.turn, reader.reader.download if reader else None
        # With no tensor of the job's, since a device's part waits for its copies.
        build = partial(_call, f"{turn.operator}.default", flight.site, turn.series, reader)
        with task.ordering:  # Another thread may end the step or the stream.
            if flight.is_reported or task.finished:
                return
            flight.is_reported, flight.site.step = True, task.step
            if flight.failure is not None:  # Only now, since the launch may have refused it too.
                task.note_unreadable(flight.failure)
            if reader is None:
                task.send(replace(build(), part=_alone(flight.part)))
            elif download is None:
                task.send(build())
            else:
                send_later(task, download, build, None)
                self._note_pending()
        seconds = time.thread_time() - began + (reader.reader.device_seconds if reader else 0.0)
        self._choice.spend(seconds, turn.series)

    def skip(self, operator: str, site: Site, reason: str) -> None:
        with self._task.ordering:
            if not self._task.finished:
                self._task.send(
                    Call(operator, replace(site, step=self._task.step), unreadable=reason)
                )

    @contextmanager
    def _reading(self, flight: Flight) -> Iterator[None]:
        began = time.thread_time()
        try:
            yield
        except Unreadable as reason:
            flight.part.unread, flight.failure = str(reason)[:500], reason
        self._choice.spend(time.thread_time() - began, flight.turn.series)


def _call(operator: str, site: Site, series: Series, reader: PartReader | None) -> Call:
    if reader is None:
        return Call(operator, site, unreadable=NEEDS_JOIN)
    with own_arithmetic():
        part = reader.finish()
    _remember(part, series)
    return Call(operator, site, unreadable=NEEDS_JOIN, part=part)


def _remember(part: Part, series: Series) -> None:
    """Give a part what the series' earlier calls have shown, and add its own."""
    kind = part.kind, part.dtype, part.shape
    part.witness, part.earlier = series.witness, series.earlier.pop(kind, ())
    values = part.received or (part.sent if part.kind == Kind.SEND else ())
    if values and part.kind in SAME_FOR_ALL:  # Ranks that count alike agree on these.
        if part.earlier not in ((), values):
            series.witness = combine((part.count, *values))
        elif series.witness and not part.earlier:
            series.witness = combine((series.witness, *values))
    series.earlier[kind] = values
    if len(series.earlier) > _MOST_KINDS:
        del series.earlier[next(iter(series.earlier))]


def _alone(part: Part) -> Part:
    """Return the part of a call that the other ranks have not chosen, as a group of its own."""
    rank = part.rank_at(part.index)
    group, members = f"{part.group}/{rank}", (range(rank, rank + 1),)
    return replace(part, group=group, members=members, index=0, count_is_estimate=False)
