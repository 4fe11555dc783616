"""Carries the ranks' records over torchrun's TCP store, and so through no device.

Any rank may be missing, rank 0 too. So the first that finds all records in, or the others silent,
decides for all. No call of the store is waited for without a limit.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, NamedTuple

_NEEDED = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
_POLL_SECONDS = 0.2
_BEAT_SECONDS = 1.0
_SHORT_SECONDS = 5.0  # For a rank that was told to stop, which torchrun will soon kill.

Decide = Callable[[Mapping[int, str]], str]  # From the records that have come, by rank.


class Member(NamedTuple):
    """This process's place among the ranks."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0

    @classmethod
    def from_environment(cls) -> "Member":
        """A shell in a job's container has all but LOCAL_RANK, and is no rank."""
        values = [os.environ.get(name, "") for name in _NEEDED]
        if all(values) and all(map(str.isdecimal, values[:3])):
            return cls(*map(int, values[:3]))
        return cls()


class _Lost(Exception):
    """The store cannot be reached."""


class Exchange:
    """One rank's end. Alone, or once the store is lost, it decides on its own record."""

    def __init__(self, member: Member, timeout: float, stopped: threading.Event) -> None:
        self.problem = ""  # Why the store was lost.
        self._member, self._timeout, self._stopped = member, timeout, stopped
        self._node = os.environ.get("GROUP_RANK") or os.uname().nodename
        self._store: Any = None
        self._beaten = 0.0

    def join(self, record: str) -> None:
        if self._member.world_size > 1:
            # This process uses no device, and must outlast a torch_npu that cannot load.
            os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
            from torch import distributed

            try:
                self._store = self._bounded(lambda: self._connect(distributed))
                self._set(f"record/{self._member.rank}", record)
            except _Lost:
                pass

    def beat(self) -> None:
        """Tell the others that this rank is at work, and worth waiting for."""
        if time.monotonic() - self._beaten > _BEAT_SECONDS:
            self._beaten = time.monotonic()
            with contextlib.suppress(_Lost):
                self._call("add", "beats", 1)

    def agree(self, name: str, record: str, expected: int, decide: Decide) -> str:
        """Hand in the record, and return the decision once `expected` ranks have done so."""
        records = {self._member.rank: record}
        try:
            self._set(f"record/{self._member.rank}", record)
            self._call("add", f"{name}/in", 1)
            self._wait(lambda: self._has(name) or self._call("add", f"{name}/in", 0) >= expected)
            if self._stopped.is_set() and not self._has(name):  # Other nodes may go on.
                name = f"{name}/{self._node}"
            if self._call("add", f"{name}/deciders", 1) > 1 and self._wait(lambda: self._has(name)):
                return self._get(name)
            for rank in range(self._member.world_size):
                if self._has(f"record/{rank}"):
                    records[rank] = self._get(f"record/{rank}")
            self._set(name, decide(records), replaces=False)
            return self._get(name)
        except _Lost:
            return decide(records)

    def speaks(self) -> bool:
        """Whether this is the rank that gives the answer on its node. Ask only once."""
        try:
            return bool(self._call("add", f"speakers/{self._node}", 1) == 1)
        except _Lost:
            return True

    def leave(self, expected: int) -> None:
        """Wait a little for the others. Once a rank fails, torchrun ends the rest and the store."""
        deadline = time.monotonic() + 2 * _SHORT_SECONDS
        try:
            left = self._call("add", "left", 1)
            while left < expected and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                left = self._call("add", "left", 0)
        except _Lost:
            pass

    def _connect(self, distributed: Any) -> Any:
        rank, address = self._member.rank, os.environ["MASTER_ADDR"]
        serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        limit = timedelta(seconds=self._timeout)
        store = distributed.TCPStore(
            address, int(os.environ["MASTER_PORT"]), None, serves, limit, wait_for_workers=False
        )
        # The store outlasts a restart, and a script may run the doctor twice.
        prefix = f"probe-doctor/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        return distributed.PrefixStore(f"{prefix}/{store.add(f'{prefix}/{rank}', 1)}", store)

    def _wait(self, condition: Callable[[], bool]) -> bool:
        """Return False once no rank has been at work for the timeout."""
        beats, heard = None, time.monotonic()
        while not condition():
            if not self._stopped.is_set() and beats != (beats := self._call("add", "beats", 0)):
                heard = time.monotonic()
            if time.monotonic() - heard > self._patience:
                return False
            time.sleep(_POLL_SECONDS + self._member.world_size / 1000)
        return True

    @property
    def _patience(self) -> float:
        return _SHORT_SECONDS if self._stopped.is_set() else self._timeout + _BEAT_SECONDS

    def _set(self, key: str, text: str, replaces: bool = True) -> None:
        self._call(*(("set", key) if replaces else ("compare_set", key, "")), text)
        self._call("add", f"{key}/set", 1)

    def _has(self, key: str) -> bool:
        """The store of torch 2.1 has no `check`."""
        return bool(self._call("add", f"{key}/set", 0))

    def _get(self, key: str) -> str:
        return str(self._call("get", key).decode(errors="replace"))

    def _call(self, method: str, *arguments: object) -> Any:
        if (store := self._store) is None:
            raise _Lost
        return self._bounded(lambda: getattr(store, method)(*arguments))

    def _bounded(self, action: Callable[[], Any]) -> Any:
        """Run it on a thread that can be left behind."""
        outcome: Future[Any] = Future()

        def act() -> None:
            try:
                outcome.set_result(action())
            except Exception as error:
                outcome.set_exception(error)

        began, thread = time.monotonic(), threading.Thread(target=act, daemon=True)
        thread.start()
        while thread.is_alive() and time.monotonic() - began < self._patience:
            thread.join(_POLL_SECONDS)
        if outcome.done() and not outcome.exception():
            return outcome.result()
        cause = str(outcome.exception()).partition("\n")[0] if outcome.done() else "no answer"
        where = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        self._store, self.problem = None, f"cannot reach the other ranks at {where}: {cause}"
        raise _Lost
