"""Offers the pieces of a replay to the sampler, and reports what cannot be judged."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from probe_agent.online.task import OnlineTask
from probe_agent.pytorch import devices
from probe_agent.pytorch.online.device_graphs.memory import Origin, View
from probe_agent.pytorch.online.device_graphs.pieces import Piece, cut
from probe_agent.pytorch.online.device_graphs.recorded_call import ADDRESS, RecordedCall
from probe_agent.pytorch.online.device_graphs.recording import Recording
from probe_agent.pytorch.online.device_graphs.taken_replay import TakenPiece, TakenReplay
from probe_agent.pytorch.online.downloads import downloader
from probe_agent.pytorch.online.pending_calls import largest_call
from probe_agent.runtime.job_errors import working_time
from probe_proto.call import Call, Fate, Site
from probe_proto.capabilities import Capabilities
from probe_proto.graph import REPLAYED
from probe_proto.stale_buffers import STALE_BUFFER

# A stream that waits takes only so many more tasks, and then the next launch waits too.
_MOST_COPIES_BEHIND_A_WAIT = 256
# The first replay of each graph needs no window, until such replays have taken this long.
_EARLY_SECONDS = 1.0
_MOST_STALE_BUFFERS = 8
_ASSUMED = Capabilities(frozenset({"aten", "npu", "custom", REPLAYED}), 1 << 62, "")
_TOO_LARGE_TO_SAMPLE = (
    "these calls of a graph can only be judged together, which takes coverage all"
)
_OUTDATED = "the graph had an update that was not recorded"
_OLD_SERVER = "the job replays a device graph, which this server cannot judge; upgrade the server"
_MOSTLY_UNJUDGED = (
    "most calls in a device graph that the job replays cannot be judged, as their rows say; "
    "to check them, run it eagerly"
)


@dataclass
class _Plan:
    made_for: Hashable
    pieces: list[Piece]
    inputs: list[tuple[View, RecordedCall]]  # The first use of each buffer that the job must keep.


class ReplaySampler:
    """Any thread that replays a graph in a window calls it."""

    def __init__(self, task: OnlineTask) -> None:
        self._task = task
        self._plans: WeakKeyDictionary[Recording, _Plan] = WeakKeyDictionary()
        self._numbers: Counter[str] = Counter()  # Of each name, in one step.
        self._step = -1
        self._charged = self._early_seconds = 0.0
        self._early = False

    def is_new(self, recording: Recording) -> bool:
        """Whether this replay is to be checked even outside a window."""
        task = self._task
        is_due = self._early_seconds < _EARLY_SECONDS and recording not in self._plans
        return is_due and task.samples and task.in_chosen_step and task.streams

    def begin(self, replay: TakenReplay) -> None:
        """Choose the pieces of a replay that is about to begin, and copy their inputs."""
        task, recording, copies = self._task, replay.recording, 0
        self._charged, self._early = working_time(), self.is_new(recording)
        if not self._capabilities.has_reference(REPLAYED):
            task.note_gap(_OLD_SERVER)
            return
        pieces, obstacle = self._plan(recording).pieces, ""
        if recording.is_outdated and not replay.waits:
            task.count(Fate.OVER_BUDGET, len(pieces))
            return
        try:
            devices.before_copies(recording.device_type)
        except devices.CannotWait as error:
            obstacle = str(error)
        self._charge()
        for piece in pieces:
            more = len(replay.late_reads(piece)) if replay.waits else 0
            if copies + more > _MOST_COPIES_BEHIND_A_WAIT and not piece.reason:
                piece = replace(piece, reason="it needs too many copies behind a graph's wait")
            call = recording.calls[piece.last]
            if site := self._take(piece.operator, piece.signature, call, piece.module):
                if reason := piece.reason or obstacle:
                    task.send(Call(piece.operator, site, unreadable=reason))
                else:
                    copies += more
                    task.note_sent(piece.size)
                    replay.add(TakenPiece(task, piece, site))
            self._charge()
        replay.make_room()
        self._charge()

    def follow(self, replay: TakenReplay) -> None:
        """Copy the outputs of a replay that has just been launched."""
        self._charged = working_time()
        for taken in replay.pieces:
            replay.copy_outputs(taken)
        self._charge()

    def end(self, replay: TakenReplay) -> None:
        """Send what was taken, once the replay has had all its updates."""
        task, recording = self._task, replay.recording
        self._charged = working_time()
        plan, calls = self._plan(recording), tuple(recording.calls)
        now = {tuple(piece.sources): piece for piece in plan.pieces} if replay.pieces else {}
        with task.ordering:
            for taken in replay.pieces:
                if recording.is_outdated:
                    taken.problem = _OUTDATED
                taken.send(now.get(tuple(taken.piece.sources)), calls)
            if not recording.is_outdated and self._capabilities.has_reference(REPLAYED):
                self._send_stale_buffers(recording, plan)
        self._charge()

    def _send_stale_buffers(self, recording: Recording, plan: _Plan) -> None:
        staleness = recording.holders.staleness
        found = [(call, staleness(view, call.operator.name)) for view, call in plan.inputs]
        for call, stale in [(call, stale) for call, stale in found if stale][:_MOST_STALE_BUFFERS]:
            if (site := self._take(STALE_BUFFER, stale, call)) is not None:
                self._task.send(Call(STALE_BUFFER, site, args=stale))

    def _take(
        self, operator: str, signature: Hashable, call: RecordedCall, module: str = ""
    ) -> Site | None:
        """Return the site of a call that the sampler takes."""
        task, place = self._task, call.place
        if self._step != task.step:
            self._step, self._numbers = task.step, Counter()
        words = operator.split(".")
        name = f"Graph.{words[2] if len(words) > 2 else words[1]}"
        self._numbers[name] += 1
        api = f"{name}.{self._numbers[name] - 1}"
        site = Site(task.step, api, call.backward, module or place.module, place.source)
        early = self._early and self._early_seconds < _EARLY_SECONDS
        taken = task.decide(site, place.modules, lambda: signature, operator, early=early)
        return site if taken else None

    @property
    def _capabilities(self) -> Capabilities:
        return self._task.capabilities or _ASSUMED

    def _plan(self, recording: Recording) -> _Plan:
        capabilities = self._capabilities
        key = recording.version, capabilities, self._task.checks_all
        if (plan := self._plans.get(recording)) is not None and plan.made_for == key:
            return plan
        pieces = cut(recording.calls, capabilities.has_reference)
        for piece in pieces:
            if piece.size > capabilities.call_bytes:
                piece.reason = capabilities.too_large
            elif not self._can_sample(piece, recording):
                piece.reason = _TOO_LARGE_TO_SAMPLE
        unjudged = sum(len(piece.sources) for piece in pieces if piece.reason)
        if 2 * unjudged > len(recording.calls) or not recording.calls:
            self._task.note_gap(_MOSTLY_UNJUDGED)
        uses = {
            view.buffer: (view, call)
            for call in reversed(recording.calls)
            for view in (*call.reads, *call.writes)
            if view.buffer.origin is Origin.OWNED and call.operator is not ADDRESS
        }
        plan = self._plans[recording] = _Plan(key, pieces, [*reversed(uses.values())])
        return plan

    def _can_sample(self, piece: Piece, recording: Recording) -> bool:
        if self._task.checks_all or piece.size <= downloader().pool.capacity:
            return True
        return piece.size <= largest_call(self._task, recording.device_type)

    def _charge(self) -> None:
        began, self._charged = self._charged, working_time()
        self._task.spend(self._charged - began)
        self._early_seconds += self._early * (self._charged - began)
