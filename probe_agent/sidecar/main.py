"""The sidecar, which moves the ring into the backlog, delivers it, and ends with the job."""

import contextlib
import json
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from probe_agent.online import ring
from probe_agent.runtime import detached, log
from probe_agent.settings import OUTCOME_VARIABLE, Settings
from probe_agent.sidecar import adjust, heartbeat
from probe_agent.sidecar.backlog import Backlog
from probe_agent.sidecar.folder_sender import FolderSender
from probe_agent.sidecar.progress import FeedbackRelay, Progress
from probe_agent.sidecar.worker import Worker
from probe_proto import host, stream
from probe_proto.call import Buffer, Fate
from probe_proto.command_line import Exit
from probe_proto.errors import UsageError

# How long it waits without progress once the job has ended. The rest of the job's
# `DRAIN_SECONDS` is for writing the spool.
PATIENCE_SECONDS = 25.0
# Once the job's process is gone, or after SIGTERM: without progress, and in all.
_HURRIED_SECONDS = 5.0
_LAST_SECONDS = 20.0
_GRACE_SECONDS = 3.0
# For so long after the job's process is gone, whoever reads its stderr is kept waiting.
_LAST_WORD_SECONDS = 1.0
# A server that was started together with the job needs this long to begin listening.
_QUIET_SECONDS = 15.0
_PROGRESS_SECONDS = 10.0
# A line that is older than this is far up in the job's log.
_FORGOTTEN_SECONDS = 60.0
_HEAP_BYTES = 512 << 20  # An eighth of this is kept once freed.


def main(arguments: str, memory: int, channel: int, findings: int, job: int, life: int) -> None:
    detached.settle(keep=(memory, channel, findings, job, life))
    os.environ["GRPC_VERBOSITY"] = "NONE"  # Its C core would write into the job's log.
    os.environ.pop("GRPC_TRACE", None)
    # Its own resolver reads only /etc/hosts and DNS, and so misses LDAP, NIS, mDNS and the like.
    os.environ["GRPC_DNS_RESOLVER"] = "native"
    host.reuse_freed_memory(_HEAP_BYTES)
    try:
        shared = ring.Reader(memory, socket.socket(fileno=channel))
        Sidecar(json.loads(arguments), shared, findings, detached.JobProcess(job)).run()
    except Exception as error:
        _report(error, None)
        os._exit(Exit.COULD_NOT_RUN)


def _report(error: Exception, rank: int | None) -> str:
    """Tell the job's log of a failure, once for all of a launcher's ranks. Return its cause."""
    off = "checking is off, and the job goes on"
    if remedy := host.limit_behind(error):
        cause = f"the sidecar process cannot go on: {remedy}"
        log.say_once("gave-up", f"{off}: {cause}", rank)
        return cause
    cause = f"the sidecar process failed with {error!r}"
    if log.mark(f"sidecar-{type(error).__name__}"):
        log.write_traceback(error)
        advice = host.suspected_limits() or "; please report this to npu-probe"
        log.say(f"{off}: {cause}{advice}", rank)
    return cause


class Sidecar:
    """The sidecar process.

    One thread moves the ring into the backlog, and another runs the transport. The main thread
    watches both, writes to the job's log, and decides when to exit.
    """

    def __init__(
        self,
        arguments: dict[str, Any],
        shared: ring.Reader,
        findings: int,
        job: detached.JobProcess,
    ) -> None:
        settings = self._settings = Settings.from_json(arguments["settings"])
        self._hello = arguments["hello"]
        self._rank: int = self._hello["rank"]
        self._job = job
        self._worker = Worker(settings, arguments["process"])
        self._calls = 0  # That have come whole.
        self._name: str = arguments["folder"]
        self._ring = shared
        memory = (settings.memory_mib << 20) - ring.CAPACITY
        folder, room = Path(settings.spool, self._name), settings.spool_mib << 20
        self._backlog = Backlog(folder, memory, room, self._hello, shared.tally)
        self._progress = Progress()
        self._relay = FeedbackRelay(findings, self._rank)
        self._transport = self._thread(self._deliver)
        self._transport_done = threading.Event()
        self._appending = threading.RLock()
        self._leaving = threading.RLock()
        self._keeping = True
        self._command = 0  # The launcher's, if it goes on and the server is to hear of that.
        self._job_left = self._terminated = self._dropped = self._cut_short = False
        self._hurried = self._orphaned = math.inf  # Since when.
        self._warned = -math.inf  # When.
        self._shown = self._last_advance = self._ended = time.monotonic()

    def run(self) -> NoReturn:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))
        self._guard(self._transport.start)
        for task in (self._receive, partial(adjust.serve, self._hello, self._ring)):
            self._guard(self._thread(task).start)
        while True:
            if self._transport_done.wait(0.1) or self._backlog.delivered:
                self._guard(self._finish)
            self._guard(self._watch)

    def _thread(self, task: Callable[[], None]) -> threading.Thread:
        return threading.Thread(target=self._guard, args=(task,), daemon=True)

    def _guard(self, task: Callable[[], None]) -> None:
        try:
            task()
        except UsageError as error:
            self._give_up(str(error))
        except Exception as error:
            self._fail(error)

    # From the ring into the backlog.

    def _receive(self) -> None:
        for flags, parts in self._ring.pieces(self._job.runs):
            with self._appending:
                if ring.Flag.CONTROL in flags:
                    self._close(**json.loads(bytes(parts[0])))
                elif not self._backlog.closed:
                    self._append(flags, parts)
            self._ring.report_pending(self._backlog.pending)
        problem = self._worker.problem(self._job.runs())
        self._close(problem, may_return=bool(problem))
        self._job_left = True

    def _append(self, flags: ring.Flag, parts: list[Buffer]) -> None:
        if ring.Flag.FIRST in flags:
            self._backlog.roll_back()
            start = b"".join(part[: stream.PREFIX.size] for part in parts)
            # The end of a step may be dropped too: its tally is a running one.
            size = stream.record_size(start)
            self._keeping = ring.Flag.GAP in flags or self._backlog.has_room(size)
            if not self._keeping and ring.Flag.CALL in flags:
                self._drop()
        self._calls += ring.Flag.CALL in flags and ring.Flag.LAST in flags
        if self._keeping:
            for part in parts:
                self._backlog.append(part)
            if ring.Flag.LAST in flags:
                self._backlog.commit()

    def _drop(self) -> None:
        self._ring.count(Fate.SPOOL_FULL)
        if not self._dropped:
            self._dropped = True
            log.say_once(
                "spool-full",
                f"calls are being lost, and the job goes on: the spool {self._settings.spool} is "
                "full; check fewer calls, or give it more room with --spool or --spool-mib",
            )

    def _close(
        self, problem: str, withdrawn: bool = False, may_return: bool = False, command: int = 0
    ) -> None:
        with self._appending:
            if not self._backlog.closed:
                command = command or (0 if withdrawn else self._worker.command())
                self._cut_short, self._command = bool(problem), command
                self._backlog.roll_back()
                tally = self._ring.tally()
                if tally[Fate.TAKEN.value] == self._calls + 1 and self._worker.was_stopped:
                    tally[Fate.TAKEN.value] -= 1  # It was in the middle of that call.
                for part in stream.end(tally, problem, withdrawn, may_return, bool(command)):
                    self._backlog.append(part)
                self._backlog.commit(close=True)

    # From the backlog to the server.

    def _deliver(self) -> None:
        settings, shared = self._settings, (self._hello, self._backlog, self._progress)
        if settings.nfs_path:
            folder = Path(settings.nfs_path, self._name)
            # Any call that the backlog takes must fit, since the server frees only whole ones.
            FolderSender(folder, max(settings.spool_mib, settings.memory_mib) << 20, *shared).run()
        else:
            host.require_room_for_grpc()
            # Late, so that the ring is served meanwhile.
            from probe_agent.sidecar.grpc_sender import GrpcSender

            GrpcSender(settings.server, settings.tls_path, *shared).run()
        self._transport_done.set()

    def _watch(self) -> None:
        """Log trouble, or stop waiting. No limit depends on a transport, which may be stuck."""
        progress, now = self._progress, time.monotonic()
        self._relay.pass_on(progress)
        self._worker.report(progress.findings)
        if self._worker.is_cut_off():
            self._ring.refuse_more()
        self._ring.report_pending(self._backlog.pending)
        self._backlog.update_manifest()
        if not self._backlog.pending and progress.trouble is None:
            progress.advance()
        if progress.advanced != self._last_advance:
            self._last_advance = progress.advanced
            self._ring.beat()
        if self._terminated and not self._backlog.closed:
            self._close("its sidecar was told to stop", may_return=True)
            log.say_once("gave-up", "checking is off: the sidecar was told to stop", self._rank)
        self._follow_job(now)
        if self._terminated or self._orphaned <= now:
            self._hurried = min(self._hurried, now)
        trouble, quiet = progress.trouble, now - progress.advanced
        hopeless = trouble is not None and trouble.certain
        if trouble and (hopeless or quiet > _QUIET_SECONDS) and self._warned < 0:
            self._warn("server", trouble.text)
        if trouble and self._warned > 0:  # The user has been told that they are in the spool.
            self._backlog.save()
        if not (self._job_left or self._terminated):
            self._shown = self._ended = now
            return
        patience = _HURRIED_SECONDS if self._hurried <= now else PATIENCE_SECONDS
        # A server that was long away may have come back this moment.
        stalled = quiet > patience and now - self._ended > _GRACE_SECONDS
        if hopeless or stalled or now - self._hurried > _LAST_SECONDS:
            self._leave_spool()
        if not trouble and now - self._shown > _PROGRESS_SECONDS and quiet < now - self._shown:
            self._shown = now
            waiting = f"{self._backlog.pending / 1e6:,.1f} MB"
            log.say(f"waiting to deliver the last {waiting}", self._rank)

    def _follow_job(self, now: float) -> None:
        """Hold the job's stderr hardly longer than the job does, since a pipe ends only then."""
        if self._job.runs():
            self._job.follow_stderr()
            return
        if self._worker.is_awaited(in_trouble=self._progress.trouble is not None):
            return
        self._orphaned = min(self._orphaned, now)
        if self._job.shares_stream and now - self._orphaned > _LAST_WORD_SECONDS:
            if (trouble := self._progress.trouble) and self._warned < 0:
                self._warn("server", trouble.text)
            elif self._backlog.pending:
                log.say(
                    f"waiting to deliver the last {self._backlog.pending / 1e6:,.1f} MB in the "
                    f"background. What cannot be delivered is kept in {self._settings.spool}, "
                    "which `probe-server --nfs-path` can check later",
                    self._rank,
                )
            self._job.release_stderr()

    def _warn(self, topic: str, cause: str) -> None:
        self._warned = time.monotonic()
        log.say_once(
            topic,
            f"{cause}. The job is not affected. Calls that cannot be delivered are kept in "
            f"{self._settings.spool}, which `probe-server --nfs-path` can check later",
        )

    # The ways out.

    def _finish(self) -> NoReturn:
        with self._leaving:
            self._transport_done.wait(1.0)  # To tell the server that its last answer has come.
            if self._warned > 0:
                log.say_once("recovered", "the calls have been delivered after all")
            self._backlog.discard()
            self._exit(delivered=True)

    def _leave_spool(self) -> NoReturn:
        with self._leaving:
            self._ring.give_up()
            progress, place = self._progress, self._settings.nfs_path or self._settings.server
            if progress.trouble:
                cause = progress.trouble.text
            elif time.monotonic() - progress.advanced < _HURRIED_SECONDS:
                cause = "the job was stopped before all its calls were delivered"
            else:
                cause = f"delivery to {place} has stalled; look at the server's output"
            if self._warned < 0:
                self._warn("server" if progress.trouble and not progress.counts else "left", cause)
            elif self._warned < max(progress.advanced, time.monotonic() - _FORGOTTEN_SECONDS):
                self._warn("left", cause)
            if lost := self._backlog.leave():
                log.say(
                    f"{lost:,} bytes of calls are lost: the spool {self._settings.spool} is full "
                    "or cannot be written; give it more room with --spool or --spool-mib",
                    self._rank,
                )
            self._exit(delivered=False)

    def _give_up(self, cause: str) -> NoReturn:
        with self._leaving:
            log.say_once("gave-up", f"checking is off, and the job goes on: {cause}", self._rank)
            self._backlog.discard()
            self._exit(delivered=False)

    def _fail(self, error: Exception) -> NoReturn:
        """End the stream with the failure as its problem, and deliver or spool what there is."""
        with self._leaving:
            try:
                cause = _report(error, self._rank)
                self._close(cause)
                self._ring.refuse_more()
                if self._transport.is_alive() and self._transport is not threading.current_thread():
                    self._transport_done.wait(_HURRIED_SECONDS)
                if self._backlog.delivered:
                    self._backlog.discard()
                elif self._backlog.pending > self._backlog.leave():
                    log.say_once(
                        "left",
                        f"the calls so far are kept in {self._settings.spool}, which "
                        "`probe-server --nfs-path` can check later",
                    )
            finally:
                self._exit(delivered=False)

    def _exit(self, delivered: bool) -> NoReturn:
        self._ring.give_up()
        counts = self._progress.counts
        checked = any(counts.get(key) for key in ("pass", "warning", "error"))
        # A server of the first release names no gaps.
        incomplete = self._progress.gaps or self._dropped or self._cut_short
        complete = delivered and checked and not incomplete
        with contextlib.suppress(Exception):  # This may be the way out of an error in just that.
            self._relay.pass_on(self._progress, complete)
        has_gap, pulses = bool(incomplete or not delivered), delivered and bool(self._command)
        self._worker.leave(self._progress.findings, checked, has_gap, pulses)
        if path := os.environ.get(OUTCOME_VARIABLE):
            outcome = {
                "counts": {key: counts.get(key, 0) for key in ("pass", "warning", "error", "skip")},
                "errors": self._relay.errors,
                "complete": complete,
            }
            if self._settings.wants_verdicts:
                outcome["warnings"] = self._relay.warnings
                outcome["verdicts"] = [json.loads(text) for text in self._progress.verdicts]
            with contextlib.suppress(OSError):
                Path(path).write_text(json.dumps(outcome))
        if pulses:
            heartbeat.take_over(self._settings, self._hello["start"], self._name, self._command)
        os._exit(0)  # Closing a channel to a frozen server can hang.
