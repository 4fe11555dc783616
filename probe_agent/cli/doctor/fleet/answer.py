"""What the ranks' records come to: the doctor's lines, its exit status and `--report`."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from probe_agent.cli.doctor.fleet.comparison import MAJORITY, REFERENCE, REPEATS, Comparison
from probe_agent.cli.doctor.fleet.records import Case, RankRecord
from probe_agent.cli.doctor.report import FORMAT, Line, public
from probe_proto.command_line import Exit

_MOST_LISTED = 6
_EVIDENCE = {
    REPEATS: "it does not repeat its own results",
    REFERENCE: "it is further from float64 than its peers",
    MAJORITY: "most of its peers agree on other results",
}
_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)


class Answer(NamedTuple):
    """What every rank gets from the one that decides. It travels as JSON."""

    status: int
    lines: list[Line]
    report: dict[str, Any]
    finished: int  # How many ranks did.
    to_measure: dict[str, list[str]]  # By rank. With those results the answer may be better.


def answer(records: Mapping[int, RankRecord], world_size: int) -> Answer:
    ranks = [record for _, record in sorted(records.items())]
    ran = [record for record in ranks if record.results]
    kinds = list(_grouped(ran, lambda record: frozenset(record.kind.items())).values())
    comparison = Comparison()
    for peers in kinds:
        comparison.add(peers)
    missing = [rank for rank in range(world_size) if rank not in records]
    odd = {rank: _odd_operators(records[rank], cases) for rank, cases in comparison.odd.items()}
    lines = [
        *_kind_lines(kinds, world_size),
        *_sharing_lines(ran),
        *(line for peers in kinds for line in _refusal_lines(peers)),
        *_undecided_lines(comparison, records),
        *_absence_lines(ranks, missing),
        *(_fault_line(records[rank], odd[rank]) for rank in sorted(odd)),
    ]
    runs = sum(results.runs for record in ran for results in record.results.values())
    totals = f"fleet: {runs:,} runs on {len(ran):,} of {_count(world_size, 'rank')}"
    if odd:
        status = Exit.FAULT
        last = Line("FAULT", f"{totals}; odd: {_names([records[rank] for rank in sorted(odd)])}")
    elif not ran:
        status, last = Exit.COULD_NOT_RUN, Line("PROBLEM", "fleet: nothing could run")
    elif any(line.state == "PROBLEM" for line in lines):
        status = Exit.INCOMPLETE
        last = Line("PROBLEM", f"{totals}, and the test is incomplete; see the lines above")
    else:
        status = Exit.NO_FAULT
        devices = {(record.host, record.physical_device or record.rank) for record in ran}
        how = "across devices and repeats" if len(devices) > 1 else "across repeats only"
        last = Line("ok", f"{totals}; no odd device in what was compared, {how}")
    if status and world_size > 1:  # torchrun has 1 for any failure.
        last = last._replace(text=f"{last.text} (exit status {status:d})")
    report = {
        "format": FORMAT,
        "exit_status": status,
        "stage": "fleet",
        "complete": not any(line.state == "PROBLEM" for line in (*lines, last)),
        "world_size": world_size,
        "missing_ranks": missing,
        "odd_ranks": sorted(odd),
        "undecided": [
            {"ranks": tied, "cases": list(map(str, cases))}
            for tied, cases in comparison.undecided.items()
        ],
        "not_deterministic": sorted(set(map(str, comparison.not_deterministic))),
        "kinds": [{**peers[0].kind, "ranks": [each.rank for each in peers]} for peers in kinds],
        "ranks": _rank_entries(ranks, odd),
    }
    to_measure = {str(rank): cases for rank, cases in comparison.to_measure.items()}
    return Answer(status, [*lines, last], report, sum(each.finished for each in ranks), to_measure)


def _odd_operators(record: RankRecord, odd: Mapping[Case, tuple[int, str]]) -> list[dict[str, Any]]:
    """Return an entry for each exercise with odd runs, the worst first."""
    ran = _grouped(map(Case.parse, record.results), lambda case: case.exercise)
    entries: list[dict[str, Any]] = [
        {
            "operator": exercise,
            "dtypes": list(dict.fromkeys(case.dtype for case in cases)),
            "odd_runs": sum(odd[case][0] for case in cases),
            "runs": sum(record.results[str(case)].runs for case in ran[exercise]),
            "evidence": sorted({odd[case][1] for case in cases}),
        }
        for exercise, cases in _grouped(odd, lambda case: case.exercise).items()
    ]
    return sorted(entries, key=lambda entry: -entry["odd_runs"] / entry["runs"])


def _fault_line(record: RankRecord, operators: Sequence[Mapping[str, Any]]) -> Line:
    counts = [
        f"{each['odd_runs']:,} of {each['runs']:,} runs of {each['operator']} "
        f"({', '.join(each['dtypes'])})"
        for each in operators
    ]
    found = {evidence for each in operators for evidence in each["evidence"]}
    why = ", and ".join(text for evidence, text in _EVIDENCE.items() if evidence in found)
    return Line("FAULT", f"{_names([record])} is odd in {_listed(counts)}: {why}")


def _kind_lines(kinds: Sequence[Sequence[RankRecord]], world_size: int) -> Iterator[Line]:
    facts = [peers[0].kind for peers in kinds]
    for peers, kind in zip(kinds, facts, strict=True):
        shown = [
            f"{key} {kind.get(key, 'unset')}"
            for key in sorted({key for each in facts for key in each} - {"type", "chip"})
            if key == "torch" or any(other.get(key) != kind.get(key) for other in facts)
        ]
        what = f"{kind['type']} ({', '.join(filter(None, [kind['chip'], *shown]))})"
        if kind["type"] == "cpu" and any(other["type"] != "cpu" for other in facts):
            yield Line("PROBLEM", f"{_names(peers)} found no accelerator, and ran on {what}")
        elif len(peers) == 1 and len(kinds) > 1:
            text = f"{_names(peers)} is the only {what}, so only its repeats were compared"
            yield Line("PROBLEM", text)
        else:
            yield Line("ok", f"device: {what}, on {_numbers([record.rank for record in peers])}")
    if world_size == 1 and kinds:
        text = "one device shows no fault that is the same each time; run several under torchrun"
        yield Line("note", text)


def _sharing_lines(ran: Sequence[RankRecord]) -> Iterator[Line]:
    on_devices = (record for record in ran if record.physical_device)
    for host, records in _grouped(on_devices, lambda record: record.host).items():
        used = len({record.physical_device for record in records})
        if used < len(records):
            yield Line("note", f"{len(records)} ranks on {host} shared {_count(used, 'device')}")
        if used < (visible := max(record.visible_devices for record in records)):
            yield Line("note", f"only {used} of the {visible} devices on {host} ran the test")


def _refusal_lines(peers: Sequence[RankRecord]) -> Iterator[Line]:
    """What all devices of a kind lack, no job can call."""
    worked = {case for record in peers for case in record.results}
    lacked = {
        case: why for each in peers for case, why in each.refused.items() if case not in worked
    }
    if lacked:
        what, why = _cases(map(Case.parse, lacked)), next(iter(lacked.values()))
        yield Line("note", f"{_numbers([each.rank for each in peers])} cannot run {what}: {why}")
    for record in peers:
        if own := sorted(worked & record.refused.keys()):
            what = f"{_cases(map(Case.parse, own))}, which can run on such a device"
            yield Line("PROBLEM", f"{_names([record])} refused {what}: {record.refused[own[0]]}")


def _undecided_lines(comparison: Comparison, records: Mapping[int, RankRecord]) -> Iterator[Line]:
    if cases := comparison.not_deterministic:
        text = "not deterministic on most devices, and so compared only beyond rounding"
        yield Line("note", f"{text}: {_cases(cases)}")
    for ranks, cases in comparison.undecided.items():
        names = _names([records[rank] for rank in ranks])
        if len(ranks) == 1:
            what = f"{names} varies in the last bits of {_cases(cases)}"
            doubt = "the device or the kernel is the cause"
        else:
            what, doubt = f"{names} disagree in {_cases(cases)}", "one or the other is wrong"
        yield Line("PROBLEM", f"{what}, and it cannot tell whether {doubt}; add more like devices")


def _absence_lines(ranks: Sequence[RankRecord], missing: Sequence[int]) -> Iterator[Line]:
    for problem, records in _grouped(ranks, _problem).items():
        if problem:
            yield Line("PROBLEM", f"{_names(records)} {problem}")
    if missing:
        yield Line("PROBLEM", f"nothing was heard of {_numbers(missing)}")


def _problem(record: RankRecord) -> str:
    if not record.finished:
        return "began, but gave no result"
    return record.problem or ("" if record.results else "could run no operator")


def _rank_entries(
    ranks: Sequence[RankRecord], odd: Mapping[int, Sequence[Mapping[str, Any]]]
) -> list[dict[str, Any]]:
    """A host has a number in place of its name."""
    hosts = {host: number for number, host in enumerate(_grouped(ranks, lambda each: each.host))}
    return [
        {
            "rank": record.rank,
            "host": hosts[record.host],
            "device": record.device,
            "physical_device": record.physical_device,
            "runs": sum(results.runs for results in record.results.values()),
            "widest": max((Case.parse(case).width for case in record.results), default=0),
            "refused": sorted(record.refused),
            "problem": _problem(record) and public(_problem(record), [record.host]),
            "odd": odd.get(record.rank, []),
        }
        for record in ranks
    ]


def _names(records: Sequence[RankRecord]) -> str:
    def name(record: RankRecord) -> str:
        device = record.device or f"local rank {record.local_rank}"
        physical = record.physical_device and f", physical device {record.physical_device}"
        return f"rank {record.rank} (host {record.host}, {device}{physical})"

    return _listed(list(map(name, records)))


def _numbers(ranks: Sequence[int]) -> str:
    """Return rising ranks as "ranks 0-3, 6"."""
    runs = _grouped(enumerate(ranks), lambda pair: pair[1] - pair[0]).values()
    texts = (f"{run[0][1]}-{run[-1][1]}" if len(run) > 1 else str(run[0][1]) for run in runs)
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(texts)}"


def _cases(cases: Iterable[Case]) -> str:
    by_exercise = _grouped(cases, lambda case: case.exercise).items()
    dtypes = {name: dict.fromkeys(case.dtype for case in each) for name, each in by_exercise}
    return _listed([f"{name} ({', '.join(each)})" for name, each in dtypes.items()])


def _listed(texts: Sequence[str]) -> str:
    more = len(texts) - _MOST_LISTED
    return ", ".join(texts[:_MOST_LISTED]) + (f" and {more:,} more" if more > 0 else "")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
