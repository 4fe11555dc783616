"""Keeps apart the calls of several processes that are one rank, each of which counts from 0."""

from collections import Counter
from dataclasses import replace

from probe_proto.call import Site
from probe_server.report.folder import ResultWriter

_NUMBERS, _FIRST_CALLERS = "process of a start", "first caller of an API"
_DIGITS = 9
# Names come from the wire, so what is kept by name needs a bound.
_MAX_APIS_A_RANK = 5000
_LONGEST_API = 200


class Processes:
    """The numbers of one job's processes: from 1 within a rank, in the order of their first calls.

    The first of a rank to call an API keeps its own names for those calls. Any other's number goes
    in front of the call's, so `Functional.linear.3` of process 2 is `Functional.linear.2000000003`.
    """

    def __init__(self, writer: ResultWriter, resumed: bool = False) -> None:
        self._writer = writer
        # Both by the rank, a space, and the start or the API.
        self._numbers: dict[str, int] = writer.load(_NUMBERS) if resumed else {}
        self._first_callers: dict[str, int] = writer.load(_FIRST_CALLERS) if resumed else {}
        self._processes = Counter(int(key.partition(" ")[0]) for key in self._numbers)
        self._apis = Counter(int(key.partition(" ")[0]) for key in self._first_callers)

    def place(self, rank: int, start: str, site: Site) -> tuple[int, Site]:
        """Return the process of a call, and its site under a name that is unique in the rank."""
        if (process := self._numbers.get(key := f"{rank} {start}")) is None:
            self._processes[rank] += 1
            process = self._numbers[key] = self._processes[rank]
            self._writer.put(_NUMBERS, key, process)
        api, _, call = site.api.rpartition(".")
        key = f"{rank} {api[:_LONGEST_API]}"
        if key not in self._first_callers and self._apis[rank] < _MAX_APIS_A_RANK:
            self._apis[rank] += 1
            self._first_callers[key] = process
            self._writer.put(_FIRST_CALLERS, key, process)
        if self._first_callers.get(key, 1) == process:
            return process, site
        return process, replace(site, api=f"{api}.{process}{call.zfill(_DIGITS)}")
