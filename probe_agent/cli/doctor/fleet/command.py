"""One rank's part in the test of a fleet, from joining the others to the exit status."""

import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from probe_agent.cli.doctor.fleet.answer import Answer, answer
from probe_agent.cli.doctor.fleet.exchange import Exchange, Member
from probe_agent.cli.doctor.fleet.records import RankRecord
from probe_agent.cli.doctor.fleet.supervisor import Supervisor
from probe_agent.cli.doctor.report import say, write_json
from probe_proto.errors import UsageError

SECONDS, TIMEOUT = 60.0, 120.0


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def run(report: Path | None, seconds: float = SECONDS, timeout: float = TIMEOUT) -> int:
    """Return the exit status, which is the same on every rank."""
    if not find_spec("torch"):
        raise UsageError("torch is not installed here; run the doctor in the job's own environment")
    member, stopped = Member.from_environment(), threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):  # torchrun sends one if any rank dies.
        signal.signal(number, lambda *_: stopped.set())
    record = RankRecord(member.rank, socket.gethostname(), member.local_rank)
    exchange = Exchange(member, timeout, stopped)

    def goes_on() -> bool:
        exchange.beat()
        return not stopped.is_set()

    def agree(name: str, expected: int) -> Answer:
        record.finished = True
        decide = partial(_decide, member.world_size)
        return Answer(*json.loads(exchange.agree(name, record.to_json(), expected, decide)))

    supervisor = Supervisor(record, timeout, goes_on)
    if member.local_rank == 0:
        say("note", f"each rank runs the same work on its device for {seconds:g} s")
    exchange.join(record.to_json())
    supervisor.run(seconds)
    found = agree("repeated", member.world_size)
    if found.to_measure and not (stopped.is_set() or exchange.problem):
        if disputed := found.to_measure.get(str(member.rank)):
            supervisor.run(disputed=disputed)
        found = agree("measured", found.finished)
    try:
        if exchange.speaks():
            if exchange.problem and not found.report["complete"]:
                say("PROBLEM", f"rank {member.rank} {exchange.problem}")
            for line in found.lines:
                say(*line)
            if report is not None:
                write_json(report, found.report)
    finally:
        exchange.leave(found.finished)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Python would restore the default as it exits.
    if exchange.problem:  # A thread may still be in the store, and would abort the exit.
        sys.stdout.flush()
        os._exit(found.status)
    return found.status


def _decide(world_size: int, texts: Mapping[int, str]) -> str:
    records = {rank: RankRecord.from_json(text) for rank, text in texts.items()}
    return json.dumps(answer({rank: each for rank, each in records.items() if each}, world_size))
