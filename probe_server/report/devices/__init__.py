"""The devices of one job: which are to check what harder, and which its errors are blamed on."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from probe_proto.codec import Label
from probe_proto.stale_buffers import STALE_BUFFER
from probe_server.report.devices import blame, blame_wording
from probe_server.report.devices.blame import Comparison, Evidence
from probe_server.report.folder import ResultWriter
from probe_server.report.ledger import Ledger
from probe_server.report.summary import Device, Finding, Summary, SuspectDevice
from probe_server.report.tables import printable
from probe_server.verdict.outcome import Insight, Row, Status, worst

_PLACES, _PEERS = "place of a start", "peers of an operator"
_FAULTS, _EVIDENCE = "fault", "evidence"
# A rank that errs is compared with the first so many that ran the operator on such inputs.
MOST_PEERS = 32
# Names come from the wire, so what is kept by name needs a bound.
_MOST_OPERATORS, _MOST_CASES = 1000, 64
_MOST_FAULTS, _MOST_FAILING_CASES = 100, 8
_MOST_SUSPECTS_TOLD = 32
_MOST_AWAITING_A_TWIN = 20_000
_ANY_CASE = ""
_RENUMBERS = {"npu": "ASCEND_RT_VISIBLE_DEVICES", "cuda": "CUDA_VISIBLE_DEVICES"}
_STRAY_WRITE = "it writes outside its output"


class _Place(NamedTuple):
    """Where a call ran."""

    rank: int
    host: str
    device: str  # By its number in the host.


@dataclass
class _Fault:
    """An operator that has had an error. The names of its fields are stored."""

    cases: list[str] = field(default_factory=list)  # That have failed.
    trials: int = 0
    strays: bool = False  # It writes outside its output, so a rerun could harm the job.


class Devices:
    """One job's evidence on its devices. The job calls it on the event loop, in stream order."""

    def __init__(self, store: ResultWriter, ledger: Ledger, resumed: bool = False) -> None:
        self.changed_ranks: set[int] = set()  # Whose suspects have changed. An intake empties it.
        self._store, self._ledger = store, ledger
        load = store.load if resumed else lambda kind: {}
        self._starts: dict[str, tuple[int, str, str]] = load(_PLACES)
        self._hosts = {rank: host for rank, host, _ in self._starts.values()}
        self._peers: dict[str, dict[str, list[int]]] = load(_PEERS)  # By operator and case.
        self._faults = {operator: _Fault(**saved) for operator, saved in load(_FAULTS).items()}
        self._evidence: dict[str, dict[_Place, Evidence]] = {name: {} for name in self._faults}
        self._erring: dict[str, list[Evidence]] = {name: [] for name in self._faults}
        for operator, saved in load(_EVIDENCE).values():
            one = Evidence(**saved)
            self._evidence[operator][_Place(one.rank, one.host, one.device)] = one
            self._erring[operator] += [one] if one.order else []
        self._asked: dict[str, frozenset[int]] = {}  # The ranks, by operator.
        self._last: dict[str, tuple[str, bool]] = {}  # Each start's last call, and if it was wrong.
        self._awaiting_twin: OrderedDict[str, tuple[_Place, bool]] = OrderedDict()
        for operator in self._faults:
            self._ask(operator)

    def suspects_for(self, rank: int) -> list[str]:
        """Return the operators that a rank is to check harder."""
        return [name for name, ranks in self._asked.items() if rank in ranks][:_MOST_SUSPECTS_TOLD]

    def host_of(self, rank: int) -> str | None:
        return self._hosts.get(rank) or None

    def begin(self, hello: Any) -> None:
        host = self._hosts[hello.rank] = printable(hello.host[:200])
        self._starts[hello.start] = hello.rank, host, printable(hello.visible_devices[:2000])
        self._store.put(_PLACES, hello.start, self._starts[hello.start])

    def add_call(self, rank: int, start: str, label: Label, rows: list[Row]) -> str:
        """Take in a call or a rerun. Return what the terminal is to say at once, if anything."""
        status, insight = worst(row.status for row in rows), rows[0].insight or {}
        last = self._last.pop(start, None)
        if status is Status.SKIP or label.operator == STALE_BUFFER:  # That is no device's fault.
            return ""
        operator, wrong = printable(label.operator), status is Status.ERROR
        _, host, visible = self._starts.get(start, (rank, "", ""))
        place = _Place(rank, host, physical_device(printable(rows[0].device), visible))
        if "seeded" in insight:
            if operator not in self._faults:
                return ""
            self._changing(operator, place).note_seeded(insight["seeded"], wrong)
            return self._note_trial(operator)
        case = "; ".join(insight.get("case", ()))
        changed = self._note_peer(operator, case, rank)
        if wrong:
            changed |= self._note_error(operator, case, place, insight)
        if rows[0].rerun and last and last[0] == operator and operator in self._faults:
            changed |= self._note_rerun(operator, place, last[1] + wrong)
        if changed and operator in self._faults:
            self._ask(operator)
        if rows[0].rerun:
            return ""
        self._last[start] = operator, wrong
        return self._note_inputs(operator, place, insight.get("inputs", ""), wrong)

    def explained(self, summary: Summary) -> Summary:
        """Return the summary with its suspect devices, and each finding's blame."""
        by_place: dict[_Place, list[str]] = {}
        for operator, erring in self._erring.items():
            for one in (one for one in erring if one.suspect):
                by_place.setdefault(_Place(one.rank, one.host, one.device), []).append(operator)
        return replace(
            summary,
            suspect_devices=[self._suspect(*entry) for entry in sorted(by_place.items())],
            findings=[self._blamed(finding) for finding in summary.findings],
        )

    # Taking in.

    def _changing(self, operator: str, place: _Place) -> Evidence:
        one = self._evidence[operator].setdefault(place, Evidence(*place))
        self._store.put(_EVIDENCE, f"{operator} {place}", lambda: (operator, vars(one)))
        return one

    def _note_peer(self, operator: str, case: str, rank: int) -> bool:
        if operator not in self._peers and len(self._peers) >= _MOST_OPERATORS:
            return False
        by_case, changed = self._peers.setdefault(operator, {}), False
        for key in _ANY_CASE, case:
            if key in by_case or len(by_case) <= _MOST_CASES:
                ranks = by_case.setdefault(key, [])
                if len(ranks) < MOST_PEERS and rank not in ranks:
                    ranks.append(rank)
                    changed = True
        if changed:
            self._store.put(_PEERS, operator, by_case)
        return changed

    def _note_error(self, operator: str, case: str, place: _Place, insight: Insight) -> bool:
        """Return whether it is news."""
        if operator not in self._faults:
            if len(self._faults) >= _MOST_FAULTS:
                return False
            self._faults[operator] = _Fault()
            self._evidence[operator], self._erring[operator] = {}, []
        fault, known = self._faults[operator], self._evidence[operator].get(place)
        new_case = case not in fault.cases and len(fault.cases) < _MOST_FAILING_CASES
        strays = not fault.strays and insight.get("diagnosis") == _STRAY_WRITE
        if known and known.order and not (new_case or strays):
            return False
        fault.cases += [case] if new_case else []
        fault.strays |= strays
        self._store.put(_FAULTS, operator, fault)
        if not (one := self._changing(operator, place)).order:
            self._erring[operator].append(one)
            one.order = len(self._erring[operator])
        return True

    def _note_rerun(self, operator: str, place: _Place, wrong: int) -> bool:
        """`wrong` counts the errors of a call and its rerun. Return whether there was any."""
        if wrong:
            one = self._changing(operator, place)
            one.both_wrong, one.one_wrong = one.both_wrong + (wrong == 2), one.one_wrong + wrong % 2
        return bool(wrong)

    def _note_inputs(self, operator: str, place: _Place, inputs: str, wrong: bool) -> str:
        """Pair a call with the last that had the same inputs, if that ran on another device."""
        if not inputs:
            return ""
        peer, peer_wrong = self._awaiting_twin.pop(inputs, (place, False))
        if peer == place:
            self._awaiting_twin[inputs] = place, wrong
            if len(self._awaiting_twin) > _MOST_AWAITING_A_TWIN:
                self._awaiting_twin.popitem(last=False)
        elif (wrong or peer_wrong) and operator in self._faults:
            self._changing(operator, place).note_twin(wrong, peer_wrong)
            self._changing(operator, peer).note_twin(peer_wrong, wrong)
            return self._note_trial(operator)
        return ""

    def _note_trial(self, operator: str) -> str:
        fault = self._faults[operator]
        fault.trials += 1
        self._store.put(_FAULTS, operator, fault)
        if (look := blame.looks_at(fault.trials)) == blame.looks_at(fault.trials - 1):
            return ""
        news = []
        tried = [one for one in self._evidence[operator].values() if one.seeded]
        for one in self._erring[operator]:
            if blame.stands_apart(one, blame.compare(one, tried), look) != one.suspect:
                place = _Place(one.rank, one.host, one.device)
                self._changing(operator, place).suspect = not one.suspect
                news += [self._suspect(place, [operator]).message] if one.suspect else []
        self._ask(operator)
        return "; ".join(f"suspect device: {message}" for message in news)

    # Deciding.

    def _compared(self, operator: str, one: Evidence) -> Comparison:
        return blame.compare(one, self._evidence[operator].values())

    def _peers_of(self, operator: str) -> set[int]:
        """Return ranks that ran the failing cases, or any case if no two ran the same."""
        by_case = self._peers.get(operator, {})
        lists = [by_case.get(case, []) for case in self._faults[operator].cases]
        if all(len(ranks) < 2 for ranks in lists):
            lists = [by_case.get(_ANY_CASE, [])]
        return {rank for ranks in lists for rank in ranks}

    def _is_shared(self, operator: str) -> bool:
        """Whether most of the devices that can be compared are wrong, leaving suspects out."""
        erring = self._erring[operator]
        if len(erring) > 2 * MOST_PEERS * _MOST_FAILING_CASES:  # Spares a count of them all.
            return True
        clean = self._peers_of(operator) - {one.rank for one in erring}
        return _cards(one for one in erring if not one.suspect) > max(len(clean), 1)

    def _ask(self, operator: str) -> None:
        """Choose the ranks that are to check an operator harder: none, once it is settled."""
        erring, ranks = self._erring[operator], set[int]()
        if not (self._faults[operator].strays or self._ledger.accepts(operator)):
            first, shared = erring[:MOST_PEERS], self._is_shared(operator)
            if not (shared and any(not one.needs_reruns for one in first)):
                ranks = {one.rank for one in first if one.needs_reruns}
            undecided = [] if shared else [one for one in erring if one.needs_trials]
            peers = self._peers_of(operator)
            if undecided and (len(erring) > 1 or peers - {erring[0].rank}):
                ranks |= {one.rank for one in undecided} | peers
        self.changed_ranks |= ranks ^ self._asked.pop(operator, frozenset())
        if ranks:
            self._asked[operator] = frozenset(ranks)

    # Reporting.

    def _suspect(self, place: _Place, operators: Sequence[str]) -> SuspectDevice:
        evidence = [self._evidence[operator][place] for operator in operators]
        trials = list(map(self._compared, operators, evidence))
        own = _tally(self._ledger, operators, [place.rank])
        every = _tally(self._ledger, operators, None)
        suspect = SuspectDevice(
            rank=place.rank,
            host=place.host or None,
            device=place.device or None,
            operators=list(operators),
            errors=own[0],
            checked=own[1],
            peers_errors=every[0] - own[0],
            peers_checked=every[1] - own[1],
            repeats=blame.repeats(evidence),
            trials=sum(each.trials for each in trials),
            trials_wrong=sum(each.errors for each in trials),
            peers_trials=sum(each.peers_trials for each in trials),
            peers_trials_wrong=sum(each.peers_errors for each in trials),
        )
        return replace(suspect, message=blame_wording.of_suspect(suspect))

    def _blamed(self, finding: Finding) -> Finding:
        operator = finding.operator
        if finding.status != Status.ERROR:
            return finding
        if operator not in self._faults:
            if operator in self._ledger.gradients.counts["error"]:
                return replace(finding, blame="kernel", blame_message=blame_wording.OF_FORMULA)
            return finding
        erring = self._erring[operator]
        repeats, suspects = blame.repeats(erring), [one for one in erring if one.suspect]
        if self._is_shared(operator):
            whose, message = "kernel", blame_wording.of_kernel(_cards(erring), repeats)
        elif suspects:
            others = [one for one in erring if not one.suspect]
            whose, message = "device", blame_wording.of_devices(suspects, others, repeats)
        else:
            has_peers = bool(self._peers_of(operator) - {one.rank for one in erring})
            trials = self._compared(operator, erring[0])
            whose, message = "undecided", blame_wording.of_doubt(erring, has_peers, trials, repeats)
        first = [Device(e.rank, e.host or None, e.device or None) for e in erring[:MOST_PEERS]]
        return replace(finding, blame=whose, repeats=repeats, blame_message=message, devices=first)


def _cards(devices: Iterable[Evidence]) -> int:
    """Ranks that share a card count once. On the host, each counts."""
    return len({(d.host, d.device) if d.host and ":" in d.device else d.rank for d in devices})


def physical_device(device: str, visible_devices: str) -> str:
    """Return `npu:5` for `npu:1` under `ASCEND_RT_VISIBLE_DEVICES=4,5`."""
    kind, _, index = device.partition(":")
    variable, _, listed = visible_devices.partition("=")
    if variable != _RENUMBERS.get(kind) or not index.isdecimal():
        return device
    names = listed.split(",")[int(index) :]
    return f"{kind}:{names[0].strip()}" if names and names[0].strip() else device


def _tally(ledger: Ledger, operators: Sequence[str], ranks: Collection[int] | None) -> list[int]:
    """Return the errors among the job's calls on some ranks or on all, and the calls checked."""
    totals = [0, 0]
    for history in filter(None, map(ledger.histories.get, operators)):
        for rank in history.ranks if ranks is None else map(str, ranks):
            passed, failed, *errors = history.ranks.get(rank, (0, 0))
            totals = [totals[0] + (errors or [failed])[0], totals[1] + passed + failed]
    return totals
