"""Decides which calls of a rank the online check takes, and sends them to its sidecar."""

import re
import time
from collections.abc import Callable, Hashable, Sequence

from probe_agent.online.ring import SidecarGone
from probe_agent.online.sampler import NO_MODULE, STEP, Sampler
from probe_agent.online.scheduler import Turns
from probe_agent.online.scrutiny import Scrutiny
from probe_agent.online.sidecar_client import DEVICE_SECONDS, HURRIED_DEVICE_SECONDS
from probe_agent.online.streaming import StreamingRank
from probe_agent.online.watch import plan
from probe_agent.online.watch.judge import NON_FINITE
from probe_agent.online.watch.watch import DEVICE_BEHIND, Watch
from probe_agent.runtime import log
from probe_agent.runtime.call_filter import CallFilter
from probe_agent.runtime.identity import Rank
from probe_agent.runtime.job_errors import pass_on_if_the_jobs
from probe_agent.settings import Coverage, Settings
from probe_proto.call import Call, Fate, Gauge, Site

TICK_SECONDS = 0.02
_LONGEST_REST_SECONDS = 0.2
# The length of a step, in a job that has no steps of its own.
TIMED_STEP_SECONDS = 10.0
# A model that has run no more often than this may only have been tried, before its training.
_TRIAL_RUNS = 8
_STEPS_WERE_TIMED = (
    "the job ran its model for a while before it made an optimizer, so its first steps were "
    "windows of time, and --steps does not count its updates from 0"
)
_MODULE_COUNTER = re.compile(r"^((?:Module|Cell)\..*\.(?:forward|backward))\.\d+$")


class Checker(StreamingRank):
    """One rank's steps, windows and calls, under any framework.

    An adapter calls `decide` for each call, `send` for each that is taken, and `spend` with its
    own time. Those three may come from any thread at once. The rest come from one at a time.
    """

    # Whether a window is open: a stretch of time with the hooks installed. A plain attribute, since
    # each call reads it.
    wanted = False
    # Whether the job marks its own steps, or has an optimizer that will. If not, they are timed.
    has_steps = False

    def __init__(self, settings: Settings, framework: str, find_rank: Callable[[], Rank]) -> None:
        super().__init__(settings, framework, find_rank)
        self._filter = CallFilter(_uncounted(settings.scope), _uncounted(settings.names))
        self._sampler = Sampler(settings, self.rank.number)
        self._named_steps = {first for first, _ in settings.steps.ranges}
        self._had_window = False  # In this step. A long one may get another.
        self._foreseen = (-1, False)  # The last step that `wants` was asked about, and its answer.
        self._began = self._ticked = self._published = self._step_began = time.monotonic()
        self._step_timed_out, self._model_runs = False, 0
        self._overhead = 0.0
        self._has_partial_step = False
        self.watch = Watch(lambda: self._sidecar, self._note_anomaly)
        self._watched_all = False  # In the last pass, beside the budget.
        self._watch_is_off = "" if settings.watch else "the watch was turned off"
        self._open_window_if_wanted()

    @property
    def may_resume(self) -> bool:
        """Whether a window may yet open, so that `tick` is needed."""
        return not self.wanted and self.chosen

    @property
    def is_idle(self) -> bool:
        """Whether it streams, and this step has had no window."""
        return self._sidecar is not None and not self._had_window

    @property
    def samples(self) -> bool:
        return self._coverage.calls == "sample"

    @property
    def checks_all(self) -> bool:
        return self._coverage.calls == "all"

    @property
    def is_off(self) -> bool:
        return self._coverage.calls == "off"

    @property
    def rest(self) -> float:
        """For how long no pass need be reported, but for those that it `minds`.

        It ends as a round does, so that ranks which serve in step open the same pass.
        """
        left = self._sampler.budget.seconds_to_tick()
        return TICK_SECONDS if self.wanted else min(left, _LONGEST_REST_SECONDS)

    @property
    def turns(self) -> Turns | None:
        """The plan of the open window, if a call's signature is all that decides on it."""
        by_plan = self.samples and not self._filter.restricts and self._sidecar is not None
        return self._sampler.scheduler.turns if by_plan and not self._sampler.attends else None

    @property
    def scrutiny(self) -> Scrutiny:
        return self._sampler.scrutiny

    @property
    def scrutinises(self) -> bool:
        """Whether the calls of the `scrutiny`'s operators are now to be run again."""
        if self.checks_all:
            return self.scrutiny.is_due(self._sidecar)
        return self._sampler.is_for_suspects

    # Each call.

    def decide(
        self,
        site: Site,
        modules: Sequence[str],
        signature: Callable[[], Hashable],
        operator: str,
        remember: Callable[[int], object] | None = None,
        early: bool = False,
    ) -> bool:
        """Return whether to capture a call. One that is left is counted.

        `modules` are those around the call, as `Module.<path>.<Class>`. `operator` is what the
        call will be sent as. `remember` is given its index in the `turns`, once those suffice.
        A call that is `early` is of new code, and needs no turn and no window.
        """
        if (sidecar := self._sidecar) is None:
            return False
        if self._filter.restricts and not self._filter.admits(_names(site, modules)):
            fate = Fate.OUT_OF_SCOPE
        elif self._coverage.calls == "all":
            return True
        else:
            sampler, key = self._sampler, signature()
            fate = sampler.decide(operator, key, sidecar, remember, site.module, early)
            if fate is Fate.TAKEN:
                return True
        sidecar.count(fate)
        return False

    def send(self, call: Call) -> None:
        if (sidecar := self._sidecar) is not None:
            sidecar.count(Fate.TAKEN)  # First, so that a call that never arrives is missed.
            self.note_sent(sidecar.send(call))

    def note_sent(self, size: int) -> None:
        """Charge the budget for moving `size` bytes of the call that was last taken."""
        if self._coverage.calls == "sample":
            self._sampler.note_sent(size)

    def affords_extra(self, spent: float) -> bool:
        """Whether a check beside the calls may go on, which has had `spent` seconds so far."""
        if (sidecar := self._sidecar) is None or self._filter.restricts:
            return False
        return self.checks_all or (
            self._sampler.affords_extra(spent, sidecar) and sidecar.has_room()
        )

    def end_call(self) -> None:
        """Have what is spent and sent next put down to no call that was taken."""
        self._sampler.end_call()

    def spend(self, seconds: float) -> None:
        """Charge the budget for a hook's own time: not the call's, nor a wait for the device."""
        self._sampler.spend(seconds)

    def spend_on_hooks(self, seconds: float) -> None:
        """Charge it for time that belongs to no call that was taken."""
        self._sampler.spend_on_hooks(seconds)

    def spend_on_collectives(self, seconds: float) -> None:
        """Charge it for time that belongs to no window."""
        self._sampler.budget.spent += seconds

    def note_overhead(self, seconds: float) -> None:
        """Report time that no window causes. Charging it could leave the job with none."""
        self._overhead += seconds

    # The watch.

    @property
    def watches(self) -> bool:
        return self.chosen and not (self._watch_is_off or self.is_off)

    def parts_to_watch(self, possible: int) -> int:
        """Return what to read of a pass that begins, which has the `possible` parts."""
        watch = self.watch
        unlimited = self._sampler.attends or (self.in_chosen_step and self.checks_all)
        if unlimited != self._watched_all or time.monotonic() > watch.plan.due_at:
            self._charge_watch(self._watched_all)
            self._watched_all = unlimited
        if not watch.has_room:
            watch.poll()
            watch.obstacle = DEVICE_BEHIND
            return 0
        parts = plan.EVERYTHING if unlimited else watch.plan.next_pass()
        watch.left_out |= possible & ~parts
        return parts

    def stop_watch(self, error: Exception) -> None:
        """Switch it off after a failure of ours. The check of calls goes on."""
        pass_on_if_the_jobs(error)
        if isinstance(error, SidecarGone):
            self.fail(error)
        elif not self._watch_is_off:
            self._watch_is_off = f"the watch failed with {type(error).__name__}"
            self.watch.trail = None
            log.write_traceback(error)
            self.note_gap(f"{self._watch_is_off}; the job's log has the traceback", True)

    def settle_watch(self, hurried: bool = False) -> RuntimeError | None:
        """Wait for its readings. Return the failure of a kernel of the job's, if that surfaces."""
        try:
            self.watch.close_trail()
            self.watch.settle(HURRIED_DEVICE_SECONDS if hurried else DEVICE_SECONDS)
        except RuntimeError as error:
            self.watch.give_up()
            return error
        return None

    def _charge_watch(self, unlimited: bool = False) -> None:
        watch_plan = self.watch.plan
        if unlimited:
            self._overhead += watch_plan.take_spent()
            return
        charged, beside = watch_plan.revise(self._coverage.budget / 100, self.watch.judge.trains)
        self._sampler.spend_on_watch(charged, watch_plan.share)
        self._overhead += beside

    def _note_anomaly(self, kind: str, step: int, module: str) -> None:
        what = "a NaN or infinity" if kind == NON_FINITE else "a spike"
        text = f"{what} in step {step}; the server's answer says where it began"
        log.say_once(f"anomaly-{kind}", text, self.rank.number)
        if self.samples:
            self._sampler.attention.draw(module)

    def _end_watched_step(self) -> None:
        began = time.thread_time()
        self._note_why_unwatched()
        self.watch.end_step(self.step)
        self.watch.plan.seconds[plan.FIXED] += (seconds := time.thread_time() - began)
        self._overhead -= seconds  # The adapter times the whole end of a step.

    def _note_why_unwatched(self) -> None:
        if not self.watches:
            self.watch.obstacle = self._watch_is_off or "the coverage was off"

    # Steps and windows.

    def wants(self, step: int) -> bool:
        """Return whether a step that has not begun will be captured. The answer stands."""
        if not super().wants(step):
            return False
        if self._foreseen[0] != step:
            allowed = self._coverage.calls == "all"
            if self.samples and (self.has_steps or not step):
                sampler, sidecar = self._sampler, self._sidecar
                named = step in self._named_steps
                allowed = sampler.begin_pass(sidecar, named) or sampler.lacks(STEP, sidecar)
                allowed = allowed or sampler.suspects_need(STEP, sidecar)
            self._foreseen = step, allowed
        return self._foreseen[1]

    def note_training(self) -> None:
        self._measure(Gauge.STEPS, self.step + 1)
        if not self._trains:
            self._trains = True
            self._sampler.renew_head_start()
            self.note_model_work()

    def note_model_work(self) -> None:
        """Start the clock of timed steps, so that step 0 includes building the model."""
        if not self._model_runs:
            self._step_began = time.monotonic()
        self._model_runs += 1

    def note_optimizer(self) -> None:
        if not self.has_steps:
            self.has_steps = True
            if self.step and self.settings.steps.ranges:
                self.note_gap(_STEPS_WERE_TIMED, in_any_step=True)

    def is_overdue(self) -> bool:
        """Return whether the step or the window would end, if the caller were in no module."""
        ends = self.samples and self._sampler.ends_between_calls(self.has_steps)
        return ends or self.step_times_out()

    def step_times_out(self) -> bool:
        """Return whether the adapter is now to begin the next step, in a job that has none."""
        timed = self._model_runs > _TRIAL_RUNS and not self.has_steps and not self.finished
        self._step_timed_out = timed and time.monotonic() - self._step_began > TIMED_STEP_SECONDS
        return self._step_timed_out

    def begin_step(self, step: int) -> None:
        self.has_steps |= not self._step_timed_out
        self._step_timed_out = False
        with self.ordering:
            if self.chosen:
                self._end_watched_step()
            self._end_step(steps_ended=step)
            self._step_began = time.monotonic()
            self._filter.begin_step()
            super().begin_step(step)
        if not self.finished:
            self._follow_adjustments(within_step=False)
            self._open_window_if_wanted()

    def minds(self, kind: Hashable) -> bool:
        """Return whether `begin_pass` must hear of such a pass, though it has just heard of one."""
        return self.samples and self.in_chosen_step and self._sampler.minds(kind, self.has_steps)

    def begin_pass(self, module: int, kind: Hashable) -> bool:
        """Note a call of an outermost module, and return whether `wanted` has changed.

        `module` identifies it. Passes of one `kind` run much the same calls.
        """
        before = self.wanted
        self._model_runs += bool(self._model_runs)
        self._look_around()
        if self.samples and self.in_chosen_step:
            self._move_window(self._sampler.ends_at_module(module, self.has_steps), kind)
            if self.wanted:
                self._sampler.note_module(module, kind)
        return self.wanted != before

    def tick(self) -> bool:
        """Return whether `wanted` has changed. An adapter calls this often, outside any module."""
        before = self.wanted
        if self._look_around() and self.samples and self.in_chosen_step:
            self._move_window(self._sampler.ends_between_calls(self.has_steps), NO_MODULE)
        return self.wanted != before

    def adjust(self, changes: dict[str, object]) -> None:
        """Change the fields of the `Coverage`, from now on."""
        self._follow_adjustments(within_step=True)
        coverage = self._coverage._replace(**changes)  # type: ignore[arg-type]
        if self._sidecar is not None:
            self._sidecar.coverage = coverage
        self._set_coverage(coverage, within_step=True)

    def _look_around(self) -> bool:
        """Follow adjustments and report, now and then. Return whether it was time to."""
        if (now := time.monotonic()) - self._ticked < TICK_SECONDS:
            return False
        self._ticked = now
        self._follow_adjustments(within_step=True)
        if now - self._published > 1:
            self._publish_gauges()
        return True

    def _move_window(self, ends: bool, kind: Hashable) -> None:
        """Within a step, close the window if it `ends`, and open one if such a pass is owed one."""
        before, sampler, sidecar = self.wanted, self._sampler, self._sidecar
        if ends:
            self._close_window()
        if self.wanted:
            return
        if not self.has_steps and self._model_runs:
            sampler.begin_pass(sidecar)
        elif not self.has_steps or time.monotonic() - self._step_began > sampler.budget.period:
            sampler.begin_round(sidecar)  # In a shorter step, it waits for the next.
        if sampler.lacks(kind, sidecar) or (
            not self.has_steps and sampler.suspects_need(kind, sidecar)
        ):
            self._open_window(kind)
        if self.wanted != before:
            self._note_partial_step()

    def _open_window_if_wanted(self) -> None:
        if self.wants(self.step):
            self._open_window(STEP)

    def _open_window(self, kind: Hashable) -> None:
        if self.samples:
            began, sidecar = time.perf_counter(), self._sidecar
            in_flight = sidecar.in_flight if sidecar else 0
            if self._sampler.lacks(kind, sidecar) or not self._sampler.suspects_need(kind, sidecar):
                self._sampler.open_window(kind, in_flight, self.feedback.findings)
            else:
                self._sampler.open_window_for_suspects(kind)
            self.spend_on_hooks(time.perf_counter() - began)
        self.wanted = self._had_window = True

    def _close_window(self) -> None:
        if self.wanted:
            self.wanted = False
            self._sampler.close_window()
            self._publish_gauges()
            if self._sidecar is not None:
                self._sidecar.mark()

    def _follow_adjustments(self, within_step: bool) -> None:
        """Take up what `probe-agent adjust` has left in the ring."""
        if self._sidecar is not None and (asked := self._sidecar.coverage) != self._coverage:
            self._set_coverage(asked, within_step)

    def _set_coverage(self, coverage: Coverage, within_step: bool) -> None:
        before = self._coverage
        if coverage.packed() == before.packed():
            return
        self._coverage = coverage
        self._sampler.budget.set_percent(coverage.budget)
        if coverage.calls != before.calls:
            self._foreseen = (-1, False)
            self._close_window()
            if within_step and "off" in (coverage.calls, before.calls):
                self._note_partial_step()
            if within_step and self.in_chosen_step and coverage.calls != "off":
                self._open_window(NO_MODULE)

    def _end_step(self, steps_ended: int = 0) -> None:
        # Under `all` it stays open into the next chosen step, for another thread's calls meanwhile.
        if not (steps_ended and self.checks_all and super().wants(steps_ended)):
            self._close_window()
        had_window, self._had_window = self._had_window, False
        if self._sidecar is not None and not self.finished:
            if steps_ended:
                self._sidecar.measure(Gauge.STEPS, steps_ended)
            if had_window:
                self._sidecar.end_step(self.step)

    def _note_partial_step(self) -> None:
        self._has_partial_step = True
        self._measure(Gauge.PARTIAL_STEPS, 1)

    def _publish_gauges(self) -> None:
        if (sidecar := self._sidecar) is not None:
            self._published, spent = time.monotonic(), self._sampler.budget.spent + self._overhead
            spent += 0.0 if self.checks_all else self.scrutiny.spent
            spent += self._sampler.attention.spent
            for gauge, value in self._sampler.gauges().items():
                sidecar.measure(gauge, value)
            sidecar.measure(Gauge.PARTIAL_STEPS, self._has_partial_step)
            sidecar.measure(Gauge.AGENT_MICROSECONDS, max(round(spent * 1e6), 0))
            sidecar.measure(Gauge.JOB_MICROSECONDS, round((self._published - self._began) * 1e6))

    def _note_new_rank(self) -> None:
        self._sampler = Sampler(self.settings, self.rank.number)
        self._sampler.budget.set_percent(self._coverage.budget)
        self._filter.begin_step()
        self._foreseen = (-1, False)
        self.wanted = False  # Nothing is learnt from the window of another rank.
        self._open_window_if_wanted()

    def _finish(self, withdrawn: bool = False, cut_short: str = "", exits: bool = False) -> None:
        failure = None
        if self.streams and not withdrawn:
            if not self._steps.ends_before(self.step):
                self._note_why_unwatched()
                self.watch.end_last_step(self.step)
            failure = self.settle_watch(hurried=bool(cut_short))
            self.watch.send(waits=True)
            self._charge_watch(unlimited=True)
        super()._finish(withdrawn, cut_short, exits)
        if failure is not None and not cut_short:  # A job that has failed has heard of it.
            raise failure

    def _end_last_step(self) -> None:
        self._publish_gauges()
        self._end_step()

    def _stop(self) -> None:
        super()._stop()
        self.wanted = False


def _names(site: Site, modules: Sequence[str]) -> list[str]:
    return [site.api, *(f"{name}.{site.direction}" for name in (site.api, *modules))]


def _uncounted(names: Sequence[str]) -> list[str]:
    """Drop the number from each module's name, since online their calls are not counted."""
    return [_MODULE_COUNTER.sub(r"\1", name) for name in names]
