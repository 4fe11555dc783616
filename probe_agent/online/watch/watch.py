"""Collects a rank's trails, and sends each step's reading and the anomalies."""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, NamedTuple

from probe_agent.online.sidecar_client import SidecarClient
from probe_agent.online.watch import plan
from probe_agent.online.watch.judge import NON_FINITE, Anomaly, Judge, Verdict, largest
from probe_agent.online.watch.plan import Plan
from probe_agent.online.watch.trail import SCALE, Trail
from probe_agent.runtime.job_errors import wait

_SEND_SECONDS = 1.0
_MOST_UNSENT_READINGS = 4096
# Trails and ends of steps. A trail that waits for a device holds an event, and it may have few.
_MOST_WAITING = 256
_POLL_SECONDS = 0.0002
# Anomalies of one kind that follow each other this closely are one run, of which few are sent.
_STEPS_BETWEEN_RUNS = 2
_ANOMALIES_OF_A_RUN = 3
_MOST_ANOMALIES = 32  # And one more for each minute.

DEVICE_BEHIND = "the device had not delivered the earlier readings"
RING_FULL = "the sidecar had no room for the readings"
_LEFT_OUT = {
    plan.OUTPUTS: "the budget did not pay for reading the model's outputs in every pass",
    plan.GRADIENTS: "the budget did not pay for reading the gradients in every pass",
    plan.BLOCKS: "the budget did not pay for a trail through the blocks in every pass",
}

# It is given the kind, the step and the module with which a run of anomalies began.
OnAnomaly = Callable[[str, int, str], None]


class _StepEnd(NamedTuple):
    step: int
    obstacle: str
    left_out: int


class Watch:
    """An adapter gives it trails from any thread. Its `Checker` tells it where steps end."""

    def __init__(self, sidecar: Callable[[], SidecarClient | None], on_anomaly: OnAnomaly) -> None:
        self.plan = Plan()
        self.judge = Judge()
        self.trail: Trail | None = None  # Of the training pass that is under way.
        self.obstacle = ""  # Why something in this step was not read.
        # Why a step has no reading, if nothing else tells.
        self.nothing_to_read = "no model's pass and no backward pass was seen"
        self.left_out = 0  # The parts that a pass of this step went without.
        self._sidecar = sidecar
        self._on_anomaly = on_anomaly
        self._lock = threading.Lock()
        self._waiting: deque[Trail | _StepEnd] = deque()
        self._verdicts: list[tuple[int, Verdict]] = []
        self._readings: list[dict[str, Any]] = []
        self._anomalies: list[dict[str, Any]] = []
        self._unwatched, self._partly = Counter[str](), Counter[str]()
        self._has_news = False
        self._began = self._sent_at = time.monotonic()
        self._runs: dict[str, tuple[int, int]] = {}  # By kind: the last step, and how many.
        self._anomalies_sent = 0

    @property
    def has_room(self) -> bool:
        return len(self._waiting) < _MOST_WAITING

    def submit(self, trail: Trail) -> None:
        """Take a trail that is complete, and judge those that have arrived."""
        trail.close()
        self.obstacle = trail.obstacle or self.obstacle
        self._waiting.append(trail)
        self.poll()

    def close_trail(self) -> None:
        trail, self.trail = self.trail, None
        if trail is not None:
            self.submit(trail)

    def add_late(self, trail: Trail) -> None:
        """Report non-finite parameters that were looked for only once a loss was not finite."""
        scales = (value for point, _, _, value in trail.entries if point is SCALE and value > 0)
        self._note_anomaly(Anomaly(NON_FINITE, trail, next(scales, 1.0)))

    def is_in_anomaly(self, step: int) -> bool:
        return step - self._runs.get(NON_FINITE, (-math.inf, 0))[0] <= _STEPS_BETWEEN_RUNS

    def end_step(self, step: int) -> None:
        self._mark_end(step)
        self.poll()

    def _mark_end(self, step: int) -> None:
        if self.trail is not None and self.trail.step <= step:
            self.close_trail()
        self._waiting.append(_StepEnd(step, self.obstacle, self.left_out))
        self.obstacle, self.left_out = "", 0

    def end_last_step(self, step: int) -> None:
        """End it, and the next too if that has begun unnoticed."""
        for each in range(step, max(step, self.trail.step if self.trail else 0) + 1):
            self._mark_end(each)

    def settle(self, patience: float) -> None:
        """Wait for the trails that are on a device. Those that do not come in time are given up."""
        deadline = time.monotonic() + patience
        while self._waiting and time.monotonic() < deadline:
            self.poll()
            if self._waiting:
                wait(lambda: time.sleep(_POLL_SECONDS))
        self.give_up()

    def give_up(self) -> None:
        ends = [each for each in list(self._waiting) if isinstance(each, _StepEnd)]
        self._waiting = deque(end._replace(obstacle=DEVICE_BEHIND) for end in ends)
        self.poll()

    def poll(self) -> None:
        """Judge what has arrived, and send it if it is time to."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            waiting = self._waiting
            while waiting:
                if isinstance(first := waiting[0], _StepEnd):
                    self._sum_up(first)
                elif first.has_arrived():
                    self._judge(first)
                else:
                    break
                waiting.popleft()
            if self._anomalies or time.monotonic() - self._sent_at > _SEND_SECONDS:
                self.send()
        finally:
            self._lock.release()

    def _judge(self, trail: Trail) -> None:
        if not trail.entries:
            return
        verdict, verdicts = self.judge.judge(trail), self._verdicts
        if verdict.anomaly is not None:
            self._note_anomaly(verdict.anomaly)
            verdict.anomaly = None
        if verdicts and verdicts[-1][0] == trail.step:
            _add(verdicts[-1][1], verdict)
        else:
            verdicts.append((trail.step, verdict))

    def _note_anomaly(self, anomaly: Anomaly) -> None:
        step, kind = anomaly.trail.step, anomaly.kind
        last, count = self._runs.get(kind, (-math.inf, 0))
        if step == last:
            return
        count = count + 1 if 0 < step - last <= _STEPS_BETWEEN_RUNS else 1
        self._runs[kind] = step, count
        allowed = _MOST_ANOMALIES + (time.monotonic() - self._began) / 60
        if count <= _ANOMALIES_OF_A_RUN and (self._anomalies_sent < allowed or last < 0):
            self._anomalies_sent += 1
            self._anomalies.append(fields := self.judge.describe(anomaly))
            if count == 1:
                self._on_anomaly(kind, step, _module_to_check(fields))

    def _sum_up(self, end: _StepEnd) -> None:
        verdicts, total = self._verdicts, None
        while verdicts and verdicts[0][0] <= end.step:
            verdict = verdicts.pop(0)[1]
            total = verdict if total is None else _add(total, verdict)
        self._has_news = True
        if total is None:
            reason = _LEFT_OUT.get(end.left_out & plan.OUTPUTS, self.nothing_to_read)
            self._unwatched[end.obstacle or reason] += 1
        elif len(self._readings) >= _MOST_UNSENT_READINGS and not self.send():
            self._unwatched[RING_FULL] += 1
        else:
            self._readings.append(_reading(end.step, total))
            if obstacle := end.obstacle or total.obstacle:
                self._partly[obstacle] += 1
            for part, reason in _LEFT_OUT.items() if end.left_out else ():
                if part & end.left_out:
                    self._partly[reason] += 1

    def send(self, waits: bool = False) -> bool:
        sidecar, self._sent_at = self._sidecar(), time.monotonic()
        if sidecar is None or not (self._has_news or self._anomalies):
            return False
        if not (waits or sidecar.has_room()):
            return False
        readings, anomalies = self._readings, self._anomalies
        self._readings, self._anomalies, self._has_news = [], [], False
        sidecar.send_watch(
            readings=readings, anomalies=anomalies, unwatched=self._unwatched, partly=self._partly
        )
        return True


def _module_to_check(anomaly: dict[str, Any]) -> str:
    first = anomaly["trail"][anomaly["first"]]
    return "" if first["phase"] == "optimizer" else str(first["module"])


def _add(total: Verdict, more: Verdict) -> Verdict:
    total.losses += more.losses
    total.obstacle = total.obstacle or more.obstacle
    total.overflow_expected |= more.overflow_expected
    if more.gradient_norm is not None:
        before = 0.0 if more.accumulates else total.gradient_norm or 0.0
        total.gradient_norm = math.hypot(before, more.gradient_norm)
    if more.output is not None:
        total.output = largest([total.output or 0.0, more.output])
    return total


def _reading(step: int, total: Verdict) -> dict[str, Any]:
    return {
        "step": step,
        "loss": sum(total.losses) / len(total.losses) if total.losses else None,
        "gradient_norm": total.gradient_norm,
        "output": total.output,
        "overflow_expected": total.overflow_expected,
    }
