"""Which ranks and steps of a process the free benchmark takes, and when it ends."""

from collections.abc import Callable

from probe_agent.free_benchmark.record import Dialect, Record
from probe_agent.free_benchmark.settings import Settings
from probe_agent.runtime import log
from probe_agent.runtime.identity import Rank


class Session:
    def __init__(self, settings: Settings, dialect: Dialect, find_rank: Callable[[], Rank]) -> None:
        self.step = 0
        self.over = False
        self._settings = settings
        self._dialect = dialect
        self._find_rank = find_rank
        self._rank: Rank | None = None
        self._record: Record | None = None

    @property
    def wanted(self) -> bool:
        return self.wants(self.step)

    def wants(self, step: int) -> bool:
        return not self.over and step in self._settings.steps

    @property
    def record(self) -> Record | None:
        """None unless this is a chosen rank."""
        return None if self.over else self._record

    def join(self) -> None:
        """A process group that starts later may still tell a process its rank."""
        if self.over or (self._rank is not None and self._rank.certain):
            return
        before, rank = self._rank, self._find_rank()
        self._rank = rank
        if before is None:
            log.mark(log.JOINED)
        if rank.number not in self._settings.ranks:
            self._record, self.over = None, rank.certain
        elif self._record is None or before is None or before.number != rank.number:
            self._record = Record(self._settings, rank.number, self._dialect)

    def begin_step(self, step: int) -> None:
        if self._settings.steps.ends_before(step):
            self.finish()
        elif self.wanted and self._record is not None:
            self._record.save()
        self.step = step

    def finish(self, withdrawn: bool = False) -> None:
        record, self._record, self.over = self._record, None, True
        if record is not None and not withdrawn:
            record.close()

    def fail(self, error: BaseException) -> None:
        number = self._rank.number if self._rank else None
        log.say(f"the free benchmark is off, and the job goes on: {error!r}", number)
        if self._record is not None:
            self._record.stopped(repr(error))
        self.over = True

    def drain(self) -> None:
        """Rows are written as they are found, so nothing waits."""

    def disown(self) -> None:
        self._record, self.over = None, True
