"""The sidecar's life: move the ring into the backlog, deliver it, and leave when the job does."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from probe_agent import notices, ring
from probe_agent.settings import OUTCOME_VARIABLE, Settings
from probe_agent.sidecar.backlog import Backlog
from probe_proto import stream
from probe_proto.call import Fate
from probe_proto.errors import UsageError

if TYPE_CHECKING:
    from probe_agent.sidecar.link import Link

# With the time to write the spool, an exit is at most 30 s late.
PATIENCE_SECONDS = 28.0
ORPHAN_PATIENCE_SECONDS = 5.0
# A server that was started together with the job needs this long to begin listening.
_QUIET_SECONDS = 15.0
_PROGRESS_SECONDS = 10.0


def main(brief: str) -> None:
    os.environ["GRPC_VERBOSITY"] = "NONE"  # Its C core would write into the job's log.
    os.environ.pop("GRPC_TRACE", None)
    Sidecar(json.loads(brief)).run()


class Sidecar:
    def __init__(self, brief: dict[str, Any]) -> None:
        self._settings = Settings.from_json(brief["settings"])
        self._hello = brief["hello"]
        self._rank: int = self._hello["rank"]
        self._job: int = brief["job"]
        self._ring = ring.Reader(brief["memory"], socket.socket(fileno=brief["channel"]))
        name = f"rank{self._rank}-{self._hello['start']}"
        self._backlog = Backlog(Path(self._settings.spool, name))
        self._link: Link | None = None
        self._job_left = threading.Event()
        self._leaving = threading.RLock()
        self._told = False

    def run(self) -> NoReturn:
        for task in (self._receive, self._deliver):
            threading.Thread(target=self._guard, args=(task,), daemon=True).start()
        shown = time.monotonic()
        while True:
            time.sleep(0.1)
            self._ring.beat()
            if (link := self._link) is None:
                continue
            now, trouble = time.monotonic(), link.trouble
            hopeless = trouble is not None and trouble.certain
            if trouble and (hopeless or now - link.advanced > _QUIET_SECONDS):
                self._tell(trouble.text)
            elif not self._job_left.is_set():
                shown = now
            elif not trouble and now - shown > _PROGRESS_SECONDS and link.advanced > shown:
                shown = now
                waiting = f"{self._backlog.pending / 1e6:,.0f} MB"
                notices.say(f"waiting for the server to check the last {waiting}", self._rank)
            orphan = os.getppid() != self._job
            patience = ORPHAN_PATIENCE_SECONDS if orphan else PATIENCE_SECONDS
            if self._job_left.is_set() and (hopeless or now - link.advanced > patience):
                self._guard(self._leave_spool)

    def _guard(self, task: Callable[[], None]) -> None:
        try:
            task()
        except Exception as error:
            self._give_up(f"the sidecar failed with {error!r}")

    def _receive(self) -> None:
        backlog, keeping = self._backlog, True
        for flags, parts in self._ring.pieces(self._job):
            if ring.Flag.CONTROL in flags:
                self._close(**json.loads(bytes(parts[0])))
                continue
            if ring.Flag.FIRST in flags:
                backlog.roll_back()
                start = b"".join(part[: stream.PREFIX.size] for part in parts)
                keeping = ring.Flag.CALL not in flags or backlog.has_room(stream.record_size(start))
                if not keeping:
                    self._ring.count(Fate.SPOOL_FULL)
            if keeping and not backlog.closed:
                for part in parts:
                    backlog.append(part)
                if ring.Flag.LAST in flags:
                    backlog.commit()
        self._close(problem="the process ended abruptly")
        self._job_left.set()

    def _close(self, problem: str, withdrawn: bool = False) -> None:
        if not self._backlog.closed:
            self._backlog.roll_back()
            for part in stream.end(self._ring.tally(), problem, withdrawn):
                self._backlog.append(part)
            self._backlog.commit(close=True)

    def _deliver(self) -> None:
        # Imported here, so that the ring is served while they load.
        from probe_agent.sidecar.link import Link, Refused
        from probe_proto import tls

        folder = self._settings.tls_path
        try:
            credentials = tls.load(Path(folder), "client") if folder else None
            self._link = Link(self._settings, credentials, self._hello, self._backlog)
            self._link.run()
        except UsageError as error:
            self._give_up(str(error))
        except Refused as error:
            self._give_up(f"the server at {self._settings.server} refuses this rank: {error}")
        with self._leaving:
            if self._told:
                notices.say_once("recovered", "the server has answered, and has checked the calls")
            self._backlog.discard()
            self._exit(delivered=True)

    def _tell(self, cause: str) -> None:
        if not self._told:
            self._told = True
            notices.say_once(
                "server",
                f"{cause}. The job goes on, and calls that cannot be delivered stay unchecked in "
                f"{self._settings.spool}",
            )

    def _leave_spool(self) -> NoReturn:
        with self._leaving:
            threading.Thread(target=self._keep_beating, daemon=True).start()
            trouble = self._link.trouble if self._link else None
            stalled = f"the server at {self._settings.server} has stalled; look at its output"
            self._tell(trouble.text if trouble else stalled)
            self._backlog.leave(self._hello)
            self._exit(delivered=False)

    def _keep_beating(self) -> None:
        while True:
            self._ring.beat()
            time.sleep(0.1)

    def _give_up(self, cause: str) -> NoReturn:
        with self._leaving:
            notices.say_once(
                "gave-up", f"checking is off, and the job goes on: {cause}", self._rank
            )
            self._ring.give_up()
            self._backlog.discard()
            self._exit(delivered=False)

    def _exit(self, delivered: bool) -> NoReturn:
        if path := os.environ.get(OUTCOME_VARIABLE):
            counts = dict.fromkeys(("pass", "warning", "error", "skip"), 0)
            counts.update(self._link.counts if self._link else {})
            errors = self._link.errors if self._link else {}
            complete = delivered and not self._ring.tally()[Fate.SPOOL_FULL]
            with contextlib.suppress(OSError):
                Path(path).write_text(
                    json.dumps({"counts": counts, "errors": errors, "complete": complete})
                )
        os._exit(0)  # Closing a channel to a frozen server can hang.
