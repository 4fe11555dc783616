"""What the online check adds to a lifecycle, under any framework."""

from probe_agent.board import Heard
from probe_agent.checker import Checker
from probe_agent.lifecycle import Lifecycle


class Online(Lifecycle[Checker]):
    @property
    def heard(self) -> Heard:
        return self._task.board.read() if self._task.board else Heard()

    def adjust(self, changes: dict[str, object]) -> None:
        with self._guard():
            self._task.adjust(changes)

    def _tick(self) -> None:
        """Call this between the job's calls, for `Checker.tick`."""
        try:
            if not self._task.tick():
                return
        except Exception as error:
            self.fail(error)
        with self._guard():
            self._on_change_within_step()

    def _on_change_within_step(self) -> None:
        """Calls have begun or ceased to be wanted."""

    def _on_training(self, step_begins: bool) -> None:
        super()._on_training(step_begins)
        with self._guard():
            self._task.note_training()
