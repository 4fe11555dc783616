"""One process's part in a dump: its rank, its step, and what becomes of each call."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from enum import Enum

from probe_agent.dump.folder import Folder, Stack
from probe_agent.dump.settings import DumpSettings
from probe_agent.runtime import log
from probe_agent.runtime.call_filter import CallFilter
from probe_agent.runtime.identity import Rank
from probe_agent.runtime.rank_state import RankState


class Skip(str, Enum):
    """Why a call has no entry. These are the keys of `skipped`."""

    NOT_COMPUTING = "not_computing"
    RISK_LEVEL = "risk_level"
    OUT_OF_SCOPE = "out_of_scope"
    DATA_MODE = "data_mode"
    IN_MODULE_DUMP = "in_module_dump"
    TRACED = "traced"
    COMPILED = "compiled"
    BACKWARD_NOT_SEPARABLE = "backward_not_separable"
    BACKWARD_REPEATED = "backward_repeated"
    BACKWARD_OF_EARLIER_STEP = "backward_of_earlier_step"
    NO_OVERFLOW = "no_overflow"
    UNREAD = "unread"
    OTHER_THREAD = "other_thread"


# What the user did not ask to leave out, and so is told of.
_GAPS = frozenset({
    Skip.TRACED, Skip.COMPILED, Skip.BACKWARD_NOT_SEPARABLE, Skip.BACKWARD_REPEATED,
    Skip.BACKWARD_OF_EARLIER_STEP, Skip.UNREAD, Skip.OTHER_THREAD,
})  # fmt: skip


class Dumper(RankState):
    """The dump of one process: it numbers and chooses calls, and has each step's `Folder`.

    A `Recorder` calls it on the job's thread, and on the thread of each device's backward.
    """

    def __init__(
        self, settings: DumpSettings, framework: str, version: str, find_rank: Callable[[], Rank]
    ) -> None:
        super().__init__(settings.ranks, settings.steps, find_rank)
        self.settings = settings
        self.filter = CallFilter(settings.scope, settings.names)
        self.overflows = 0
        self.path = settings.path  # Where the next folder is made.
        self.numbering = 0  # It changes whenever the calls' numbers begin again.
        self._header = {
            "task": settings.task,
            "level": settings.level,
            "framework": framework,
            "framework_version": version,
        }
        self._lock = threading.RLock()
        self._folder: Folder | None = None
        self._counters: Counter[str] = Counter()
        self._skipped: Counter[Skip] = Counter()
        self._all_skipped: Counter[Skip] = Counter()
        self._said: set[str] = set()
        self._saw_calls = False
        self._paths_of_step: set[str] = set()

    def number(self, name: str) -> int:
        """Return how many calls of this name the step has had before."""
        with self._lock:
            self._counters[name] += 1
            return self._counters[name] - 1

    def chooses(self, names: Sequence[str], direction: str) -> bool:
        """Decide on a call as it begins. `names` are its own and those of the modules around it."""
        if not self.filter.admits(names):
            self.count(Skip.OUT_OF_SCOPE)
        elif direction not in self.settings.parts:
            self.count(Skip.DATA_MODE)
        else:
            return True
        return False

    def count(self, reason: Skip) -> None:
        with self._lock:
            self._skipped[reason] += 1

    def save(self, stem: str, suffix: str, *parts: bytes | memoryview) -> str | None:
        """Write a tensor's file, and return its `data_name`."""
        with self._lock:
            return None if self.finished else self._opened().save(stem, suffix, *parts)

    def write(
        self, name: str, entry: Mapping[str, object], parent: str | None, stack: Stack = ()
    ) -> None:
        with self._lock:
            if not self.finished:
                self._opened().add(name, entry, stack)
                if self.settings.tracks_modules and self.settings.stacks:
                    self._opened().add_parent(name, parent)

    def note_overflow(self, text: str) -> None:
        """Announce an overflow whose entry is written, and finish at `overflow_nums`."""
        with self._lock:
            self.overflows += 1
            self.say(f"step {self.step}: {text}")
            if self.overflows == self.settings.most_overflows:
                self.finish()

    def say(self, text: str) -> None:
        log.say(text, self.rank.number)

    def say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self.say(text)

    def flush(self) -> None:
        """Bring the files up to date. A step in which nothing was chosen gets them too."""
        with self._lock:
            ran = self.wanted and self.joined and bool(self._skipped)
            if self._folder is not None or (ran and not self.settings.checks_overflow):
                problem = "a model ran in a thread that had not called start()"
                unseen = self._skipped[Skip.OTHER_THREAD]
                self._opened().flush(self._skipped_counts(), problem if unseen else "")

    def begin_step(self, step: int) -> None:
        with self._lock:
            self._end_step()
            if step != self.step:
                self._paths_of_step.clear()
            super().begin_step(step)

    def finish(self, withdrawn: bool = False) -> None:
        with self._lock:
            if self.finished:
                return
            self._end_step()
            took_part = self.joined and self.chosen
            self._stop()
            if took_part and not withdrawn:
                self._say_summary()

    def fail(self, error: BaseException) -> None:
        """Switch dumping off, with one message. This never raises."""
        with self._lock:
            if self.finished:
                return
            self._stop()
            if isinstance(error, OSError):
                problem = f"cannot write in {self.path}: {error.strerror or error}"
                remedy = "choose another dump_path, or dump less with step, rank, scope or list"
            else:
                problem, remedy = f"the agent failed with {error!r}", "please report this"
            self.say(
                f"dumping is off from step {self.step}, and the job goes on: {problem}; {remedy}"
            )
            if not isinstance(error, OSError):
                log.write_traceback(error)
            with contextlib.suppress(Exception):
                self._close(problem)

    def disown(self) -> None:
        self._stop()
        self._lock = threading.RLock()  # In a forked child, no thread is left to release it.
        self._close()

    def _on_join(self, before: Rank) -> None:
        if self.rank.number != before.number:
            self._close(f"this process turned out to be rank {self.rank.number}")

    def _opened(self) -> Folder:
        if self._folder is None:
            tensors = self.settings.task != "statistics"
            self._folder = Folder(self.path, self.step, self.rank.number, self._header, tensors)
            if (path := self._folder.path) in self._paths_of_step:
                remedy = "to keep both, call step() or change dump_path between them"
                self.say_once("again", f"a second dump replaces the first in {path}; {remedy}")
            self._paths_of_step.add(path)
        return self._folder

    def _skipped_counts(self) -> dict[str, int]:
        return {reason.value: count for reason, count in self._skipped.items()}

    def _end_step(self) -> None:
        self.flush()
        if (folder := self._folder) is not None:
            self.say(
                f"step {self.step}: {folder.entries} entries in {folder.path}{_gaps(self._skipped)}"
            )
            self._explain_filter(folder.entries)
        self._saw_calls = self._saw_calls or folder is not None or bool(self._skipped)
        self._close()
        self._all_skipped += self._skipped
        self._skipped.clear()
        self._counters.clear()
        self.numbering += 1
        self.filter.begin_step()

    def _explain_filter(self, entries: int) -> None:
        if (name := self.filter.unmet) and not self.settings.checks_overflow:
            text = f"scope has {name}, but no such call came in its turn in step {self.step}"
            self.say_once("scope", f"{text}; take both names from a dump without scope")
        elif not entries and self.settings.names:
            self.say_once("list", "list matched no call; it takes parts of names, in their case")

    def _close(self, problem: str = "") -> None:
        with self._lock:
            folder, self._folder = self._folder, None
            if folder is not None:
                try:
                    if problem:
                        folder.flush(self._skipped_counts(), problem)
                finally:
                    folder.close()

    def _say_summary(self) -> None:
        if not self._saw_calls:
            steps = str(self.settings.steps)
            why = f"no call came in step {steps}" if steps else "no call came while dumping was on"
            self.say(f"nothing was dumped: {why}, and the job ended in step {self.step}")
        elif self.settings.checks_overflow:
            calls = self._all_skipped[Skip.NO_OVERFLOW] + self.overflows
            enough = self.overflows == self.settings.most_overflows
            self.say(
                f"{self.overflows} of {calls} calls made a NaN or an infinity"
                + _gaps(self._all_skipped)
                + ("; overflow_nums is reached, so no more are checked" if enough else "")
            )


def _gaps(skipped: Mapping[Skip, int]) -> str:
    gaps = [f"{count} {reason.value}" for reason, count in skipped.items() if reason in _GAPS]
    return f" (left out: {', '.join(gaps)})" if gaps else ""
