"""What each start of a rank ran and sampled, and how much of the job they cover together."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from probe_proto import indices
from probe_proto.call import Fate, Gauge
from probe_proto.errors import UsageError
from probe_proto.indices import Indices, Span
from probe_server.report.answer import UNFINISHED, Coverage, LeftOut
from probe_server.report.tables import printable
from probe_server.report.wording import listed, named, several
from probe_server.verdict.outcome import Status, worst

# In place of an agent's coverage. The dump is then the whole of what there is to check.
DUMP = "dump"
# Among the reasons why the calls that were seen are not all of the job's.
UNCOUNTED_RANKS = "the calls of the other ranks were not counted"
UNKNOWN_RANKS = "the job may have other ranks"
UNKNOWN_CHOICES = "the agent did not say what it was told to check"
# Names come from the wire, so what is kept by name needs a bound.
_MAX_SUSPECTS_TOLD = 100
_MAX_UNSEEN = 20
_MAX_SPANS_LEFT_OUT = 100
# Of a start's runs of sampled steps, the first and the latest this many are listed.
_STEP_RUNS_AT_EACH_END = 50


@dataclass
class Start:
    """The account of one start of one rank. The names of its fields are stored."""

    rank: int
    framework: str
    received: int = 0
    tally: dict[str, int] = field(default_factory=dict)
    steps: list[list[int]] = field(default_factory=list)  # Inclusive ranges.
    steps_unlisted: int = 0  # Sampled too.
    offset: int = 0  # Where the records that are in this account end.
    finished: bool = False  # It has ended, or was given up on.
    finished_at: float = 0.0  # By the wall clock, which outlasts a restart.
    ended: bool = False
    withdrawn: bool = False
    may_return: bool = False
    problem: str = ""
    counts: dict[str, int] = field(default_factory=lambda: {s.value.lower(): 0 for s in Status})
    suspects: dict[str, str] = field(default_factory=dict)  # Each one's worst, for the agent.
    # What the agent was told to check. An agent of the first release does not say.
    world_size: int = 0
    chosen_ranks: str = ""
    chosen_steps: str = ""
    coverage: str = ""
    budget: float = 0.0
    unseen: list[str] = field(default_factory=list)  # What computed out of the agent's sight.
    failed: int = 0  # Of its skipped calls, those that we failed to judge.
    first_failure: str = ""

    @property
    def gaps(self) -> list[str]:
        gaps = [*self.unseen]
        if self.problem or not self.finished:
            gaps.append(self.problem or UNFINISHED)
        if self.failed:
            calls = several(self.failed, "call")
            gaps.append(f"{calls} could not be judged, first {self.first_failure}")
        return gaps

    @property
    def lost(self) -> int:
        return max(
            self.tally.get(Fate.TAKEN, 0) - self.received, self.tally.get(Fate.SPOOL_FULL, 0)
        )

    def note_unseen(self, reason: str) -> None:
        reason = printable(reason[:500])
        if reason not in self.unseen and len(self.unseen) < _MAX_UNSEEN:
            self.unseen.append(reason)

    def note_verdict(self, operator: str, status: Status) -> None:
        self.counts[status.value.lower()] += 1
        room = operator in self.suspects or len(self.suspects) < _MAX_SUSPECTS_TOLD
        if room and status.is_fault:
            so_far = Status(self.suspects.get(operator, status))
            self.suspects[operator] = worst([so_far, status]).value

    def note_step(self, step: int) -> None:
        if self.steps and self.steps[-1][0] <= step <= self.steps[-1][1] + 1:
            self.steps[-1][1] = max(step, self.steps[-1][1])
        else:
            self.steps.append([step, step])
        if len(self.steps) > 2 * _STEP_RUNS_AT_EACH_END:
            first, last = self.steps.pop(_STEP_RUNS_AT_EACH_END)
            self.steps_unlisted += last - first + 1

    @property
    def listed_steps(self) -> list[Span]:
        return [(first, last) for first, last in self.steps]

    @property
    def steps_sampled(self) -> int:
        return self.steps_unlisted + sum(last - first + 1 for first, last in self.steps)

    @property
    def steps_run(self) -> int:
        return max(self.tally.get(Gauge.STEPS, 0), self.steps[-1][1] + 1 if self.steps else 0)

    @property
    def unlisted_span(self) -> Span:
        """The steps among which `steps_unlisted` lie."""
        if not self.steps_unlisted:
            return 0, -1
        return self.steps[_STEP_RUNS_AT_EACH_END - 1][1], self.steps[_STEP_RUNS_AT_EACH_END][0]

    @property
    def unsampled_steps(self) -> list[Span]:
        return indices.without([(0, self.steps_run - 1)], [*self.listed_steps, self.unlisted_span])

    def note_tally(self, tally: Mapping[str, int]) -> None:
        self.tally = {key.value: tally.get(key.value, 0) for keys in (Fate, Gauge) for key in keys}
        self.world_size = tally.get(Gauge.WORLD_SIZE) or self.world_size


class Extent:
    """The ranks and steps that a job has, and those that its starts saw, at one moment."""

    def __init__(self, starts: Collection[Start], expected_ranks: Collection[int]) -> None:
        """`expected_ranks` are those of the server's --rank-list, which takes no other."""
        self._all = starts
        self.starts = [start for start in starts if not start.withdrawn]
        self._is_dump = any(start.coverage == DUMP for start in self.starts)
        self.came = indices.spans_of(start.rank for start in self.starts)
        self._ended_early = [s for s in self.starts if s.tally.get(Gauge.ENDED_EARLY)]
        world = max((start.world_size for start in self.starts), default=0)
        whole, choices = [(0, world - 1)], {start.chosen_ranks for start in self.starts}
        chosen = [span for text in choices for span in parse_choice(text) or whole]
        self.absent_ranks = indices.without(indices.spans_of(expected_ranks) or chosen, self.came)
        known = indices.joined([*whole, *chosen, *self.came, *self.absent_ranks])
        self._unchosen_ranks = indices.without(known, [*self.came, *self.absent_ranks])
        # With no sign of any other rank, the job is taken to be what came.
        alone = not any(choices) and len(known) == 1 and known[0][0] == 0
        self._ranks = indices.size(known) if world or alone else 0

    def coverage(self, checked: int, seen: int) -> Coverage:
        """Return the job's coverage, given how many of its calls were checked and seen."""
        share, sampled = self._share_seen, sum(start.steps_sampled for start in self.starts)
        return Coverage(
            share=None if share is None else float(f"{share * checked / max(seen, 1):.4g}"),
            uncounted=self._uncounted,
            ranks=self._ranks,
            ranks_sampled=indices.size(self.came),
            steps_known=self._steps_known,
            steps=sampled if self._is_dump else sum(start.steps_run for start in self.starts),
            steps_sampled=sampled,
            operators=total(self._all, Gauge.OPERATORS),
            operators_sampled=total(self._all, Gauge.OPERATORS_TAKEN),
            signatures=total(self._all, Gauge.SIGNATURES),
            signatures_sampled=total(self._all, Gauge.SIGNATURES_TAKEN),
            agent_seconds=total(self._all, Gauge.AGENT_MICROSECONDS) / 1e6,
            job_seconds=total(self._all, Gauge.JOB_MICROSECONDS) / 1e6,
        )

    def left_out(self, calls: LeftOut, filtered: list[str]) -> LeftOut:
        """Add the ranks and steps to `calls`, and the operators that the lists filtered."""
        reasons = [*self._unchosen(), *calls.reasons]
        if filtered:
            reasons.append(f"the lists leave out {listed(filtered)}")
        missed = (
            s.tally.get(Gauge.OPERATORS, 0) - s.tally.get(Gauge.OPERATORS_TAKEN, 0)
            for s in self.starts
        )
        if (most := max(missed, default=0)) > 0:  # The agent tells only how many they are.
            reasons.append(f"{several(most, 'operator')} that a rank ran, and never sampled")
        steps: list[list[int | None]] = [[*span] for span in self._unsampled_steps]
        del steps[_MAX_SPANS_LEFT_OUT:]
        if (first := self._first_step_after_the_end) is not None:
            steps.append([first, None])
        operators, ranks = sorted({*calls.operators, *filtered}), self._unchosen_ranks
        return LeftOut(reasons, self._advice(), operators, [[*span] for span in ranks], steps)

    @property
    def _uncounted(self) -> str:
        """Why the calls that were seen are not all of the job's, if they are not."""
        if self._is_dump:
            return ""
        starts = self.starts
        reasons = {
            "the check has not finished": not all(s.finished for s in starts),
            "some of the job could not be seen": self._hidden,
            "the job went on after the last chosen step": self._ended_early,
            "the calls of the other steps were not counted": self._unsampled_steps,
            "the agent's hooks were out for parts of a step": self._partial_steps,
            UNCOUNTED_RANKS: self._ranks > indices.size(self.came),
            UNKNOWN_RANKS: not self._ranks,
            UNKNOWN_CHOICES: not self._choices_known,
        }
        return next((reason for reason, holds in reasons.items() if holds), "")

    @property
    def _steps_known(self) -> bool:
        return (
            self._choices_known
            and not self._ended_early
            and not any(s.problem for s in self.starts)
        )

    @property
    def _share_seen(self) -> float | None:
        """The share of the job that had hooks in, if its steps and its ranks are all alike."""
        if self._is_dump:
            return 1.0
        if not (self._ranks and self._steps_known) or self._hidden or self._partial_steps:
            return None
        steps = max(sum(start.steps_run for start in self.starts), 1)
        sampled = sum(start.steps_sampled for start in self.starts)
        return min(sampled / steps, 1) * indices.size(self.came) / self._ranks

    @property
    def _partial_steps(self) -> bool:
        return any(start.tally.get(Gauge.PARTIAL_STEPS) for start in self.starts)

    @cached_property
    def _unsampled_steps(self) -> list[Span]:
        """The steps that ran with no hook on some rank, as far as the starts list them."""
        if self._is_dump:
            return []
        alike = {(s.steps_run, s.unlisted_span, *map(tuple, s.steps)): s for s in self.starts}
        return indices.joined(span for start in alike.values() for span in start.unsampled_steps)

    @cached_property
    def _unchosen_steps(self) -> list[Span]:
        """The part of `unsampled_steps` that --steps leaves out."""
        choices = [parse_choice(text) for text in {start.chosen_steps for start in self.starts}]
        if not all(choices):
            return []
        return indices.without(self._unsampled_steps, (span for each in choices for span in each))

    @property
    def _first_step_after_the_end(self) -> int | None:
        return min((start.steps_run for start in self._ended_early), default=None)

    def _unchosen(self) -> list[str]:
        """Return a phrase for each group of ranks or steps that was not checked, by choice."""
        if self._is_dump:
            return ["whatever the job computed outside this dump"]
        lines = not_chosen(self._unchosen_ranks)
        if not (lines or self._ranks) and any(start.chosen_ranks for start in self.starts):
            lines.append("any other rank that the job has: not in --ranks")
        unchosen = [named("step", self._unchosen_steps)] if self._unchosen_steps else []
        if (first := self._first_step_after_the_end) is not None:
            unchosen.append(f"every step from {first} on")
        if unchosen:
            lines.append(f"{', and '.join(unchosen)}: not in --steps")
        why = "to stay within the budget" if self._budgets else "no call was seen there"
        if rest := indices.without(self._unsampled_steps, self._unchosen_steps):
            more = ", and more in between" if any(s.steps_unlisted for s in self.starts) else ""
            lines.append(f"{named('step', rest)}{more}: {why}")
        if self._partial_steps:
            lines.append(f"parts of the steps that were sampled: {why}")
        return lines

    def _advice(self) -> str:
        """Say how to check more, if sampling has left anything out."""
        fates = (Fate.REPEAT, Fate.OVER_BUDGET, Fate.SERVER_BEHIND, Fate.RING_FULL)
        calls = any(start.tally.get(fate) for start in self.starts for fate in fates)
        steps = self._partial_steps or self._unsampled_steps != self._unchosen_steps
        if not (self._budgets and (calls or steps)):
            return ""
        budget = f" of {max(self._budgets):g}% of the job's time" if any(self._budgets) else ""
        return (
            f"The agent samples, to stay within its budget{budget}. To check more, give "
            "probe-agent a larger --budget, or --coverage all with a few --steps."
        )

    @cached_property
    def _budgets(self) -> set[float]:
        """The budgets of the starts that sampled, whether from the first or after an `adjust`."""
        return {
            start.budget
            for start in self.starts
            if start.coverage == "sample" or start.tally.get(Gauge.SIGNATURES)
        }

    @property
    def _choices_known(self) -> bool:
        """An agent of the first release says neither its choices nor that it ended early."""
        return all(start.coverage for start in self.starts)

    @property
    def _hidden(self) -> bool:
        return any(s.unseen or s.problem or s.tally.get(Fate.COMPILED) for s in self.starts)


def not_chosen(ranks: list[Span]) -> list[str]:
    """Return the phrase for ranks that were left out by choice, if there are any."""
    return [f"{named('rank', ranks)}: not in --ranks or --rank-list"] if ranks else []


def total(starts: Iterable[Start], key: Fate | Gauge) -> int:
    name = key.value  # An enum is slow to hash.
    return sum(start.tally.get(name, 0) for start in starts)


@lru_cache(maxsize=64)
def parse_choice(choice: str) -> tuple[Span, ...]:
    """Return no range for a choice of all. The text is from the wire, and may be anything."""
    try:
        return Indices.parse(choice, "").ranges
    except UsageError:
        return ()
