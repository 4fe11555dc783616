"""The online check's account of computing that its hooks do not see, under any framework."""

import threading

from probe_agent.online import Online


class UnseenComputing(Online):
    """An adapter calls `_prepare_for_unseen` before it makes its lifecycle."""

    def _prepare_for_unseen(self) -> None:
        self._unseen: set[str] = set()  # The reasons that were noted in this step.
        self._hides_steps = ""  # The one from another thread, where no steps are counted.
        self._joining = threading.RLock()

    def note_unseen(self, reason: str) -> None:
        """Note a gap. Any thread may call this, and the process may have computed nothing else."""
        if reason in self._unseen or self._paused or self._task.over:
            return
        self._unseen.add(reason)
        if threading.get_ident() != self._thread:
            self._hides_steps = reason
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
        self._hides_steps = ""

    def _finish(self, withdrawn: bool) -> None:
        if self._hides_steps and not withdrawn:  # The chosen steps may have passed there.
            self._task.note_gap(self._hides_steps, in_any_step=True)
        super()._finish(withdrawn)
