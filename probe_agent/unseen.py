"""The online check's account of computing that its hooks do not see, under any framework."""

import threading

from probe_agent.online import Online


class UnseenComputing(Online):
    """An adapter calls `_prepare_for_unseen` before it makes its lifecycle."""

    def _prepare_for_unseen(self) -> None:
        self._unseen: set[str] = set()  # The reasons that were noted in this step.
        self._joining = threading.RLock()

    def note_unseen(self, reason: str) -> None:
        """Note a gap. Any thread may call this, and the process may have computed nothing else."""
        if reason in self._unseen or self._paused or self._task.over:
            return
        self._unseen.add(reason)
        try:
            with self._joining:
                self._trains = True
                self._join()
                self._task.note_gap(reason)
        except Exception as error:
            self.fail(error)

    def _join(self) -> bool:
        with self._joining:
            return super()._join()

    def _begin_step(self, step: int) -> None:
        super()._begin_step(step)
        self._unseen.clear()
