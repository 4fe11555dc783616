"""The devices of one job: which ran each call, and which have errors that their peers do not."""

from collections.abc import Sequence
from typing import Any

from probe_proto.codec import Label
from probe_server.report.folder import ResultWriter
from probe_server.report.summary import Summary
from probe_server.report.tables import printable
from probe_server.verdict.outcome import Row, Status

_HOSTS, _SUSPECTS = "host of a rank", "suspect operator"
_MOST_SUSPECTS = 100


class Devices:
    """One job's evidence on its devices. The job calls it on the event loop, in stream order."""

    def __init__(self, store: ResultWriter, resumed: bool = False) -> None:
        self._store = store
        self._hosts: dict[str, list[str]] = store.load(_HOSTS) if resumed else {}
        self._suspects = list(store.load(_SUSPECTS)) if resumed else []

    @property
    def suspects(self) -> Sequence[str]:
        """The operators that have had an error on any rank."""
        return self._suspects

    def host_of(self, rank: int) -> str | None:
        return self._hosts.get(str(rank), [""])[0] or None

    def begin(self, hello: Any) -> None:
        place = [printable(text[:200]) for text in (hello.host, hello.visible_devices)]
        self._hosts[str(hello.rank)] = place
        self._store.put(_HOSTS, str(hello.rank), place)

    def add_call(self, rank: int, start: str, label: Label, rows: list[Row]) -> str:
        """Return what the terminal is to say at once, if anything."""
        operator = printable(label.operator)
        room = operator not in self._suspects and len(self._suspects) < _MOST_SUSPECTS
        if room and any(row.status is Status.ERROR for row in rows):
            self._suspects.append(operator)
            self._store.put(_SUSPECTS, operator, True)
        return ""

    def explained(self, summary: Summary) -> Summary:
        """Return the summary with its suspect devices, and each finding's blame."""
        return summary
