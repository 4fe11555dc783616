from probe_agent.runtime.identity import Rank
from probe_agent.runtime.rank_state import RankState
from probe_proto.indices import Indices

UNKNOWN = Rank(0, certain=False)
SECOND = Rank(1, certain=True, world_size=2, in_group=True)


class Task(RankState):
    def __init__(self, *found, ranks="1", steps="1-2"):
        self.moves = []
        chosen = Indices.parse(ranks, "ranks"), Indices.parse(steps, "steps")
        super().__init__(*chosen, iter(found).__next__)

    def _on_join(self, before):
        self.moves.append((before.number, self.rank.number))

    def finish(self, withdrawn=False):
        self._stop()

    def fail(self, error):
        self._stop()


def test_a_rank_outlasts_its_process_group():
    task = Task(UNKNOWN, SECOND, UNKNOWN, Rank(3, certain=True))
    assert not task.chosen and not task.over
    for _ in range(3):
        task.join()
    assert task.moves == [(0, 1), (1, 1), (1, 1)]
    assert task.chosen


def test_a_rank_that_is_surely_not_chosen_is_over():
    assert Task(SECOND, ranks="0").over


def test_only_the_chosen_steps_are_wanted_and_the_last_ends_the_task():
    task, states = Task(SECOND), []
    for step in range(1, 5):
        states.append((task.wanted, task.over))
        task.begin_step(step)
    assert states == [(False, False), (True, False), (True, False), (False, True)]
