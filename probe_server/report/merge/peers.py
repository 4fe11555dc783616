"""Compares a rank with its peers on other servers, which were never asked for trials.

The job's own calls stand in for those. Two things keep a rank's data from accusing its device: the
fault must not repeat on the same inputs, and only calls of one module, dtype and shape are
compared.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from probe_server.report import blame
from probe_server.report.blame import Comparison, Evidence
from probe_server.report.page.details import ERROR, SKIP, DetailRow
from probe_server.report.summary import Finding, Summary, SuspectDevice
from probe_server.report.wording import listed, several

_MOST_TESTED = 32  # Of one operator's ranks.


def with_suspects(whole: Summary, parts: Sequence[Summary], rows: Iterable[DetailRow]) -> Summary:
    """Add the devices that stand apart in all servers' rows, which are read only if need be."""
    open_ = {f.operator for f in whole.findings if f.blame == "undecided" and f.repeats is False}
    if not open_:
        return whole
    evidence = _evidence(rows, open_)
    suspects, findings = list(whole.suspect_devices), []
    for finding in whole.findings:
        tested = _apart(finding, evidence.get(finding.operator, {}))
        apart = [(_device(rank, finding.operator, parts), found) for rank, found in tested]
        for device, comparison in apart:
            _accuse(suspects, device, finding.operator, comparison)
        findings.append(_blamed(finding, [device for device, _ in apart]) if apart else finding)
    return replace(whole, findings=findings, suspect_devices=sorted(suspects, key=lambda s: s.rank))


def _evidence(
    rows: Iterable[DetailRow], operators: Collection[str]
) -> dict[str, dict[int, Evidence]]:
    """One fault may spoil all outputs of a call, so those that an API has in a row count once."""

    def call(row: DetailRow) -> tuple[int, int, str, str]:
        return row.rank or 0, row.step, row.operator, row.name.rpartition(".")[0]

    evidence: dict[str, dict[int, Evidence]] = {operator: {} for operator in operators}
    for (rank, _, operator, _), group in groupby(
        (r for r in rows if r.operator in operators), call
    ):
        if outputs := [row for row in group if row.severity != SKIP]:
            signature = " ".join([outputs[0].module, *(row.dtype + row.shape for row in outputs)])
            one = evidence[operator].setdefault(rank, Evidence(rank, "", ""))
            tally = one.seeded.setdefault(signature, [0, 0])
            tally[:] = tally[0] + 1, tally[1] + any(row.severity == ERROR for row in outputs)
    return evidence


def _apart(finding: Finding, by_rank: dict[int, Evidence]) -> Iterator[tuple[int, Comparison]]:
    for order, rank in enumerate(finding.ranks[:_MOST_TESTED], 1):
        if one := by_rank.get(rank):
            comparison = blame.compare(one, (peer for peer in by_rank.values() if peer is not one))
            if blame.stands_apart(replace(one, order=order), comparison, look=1):
                yield rank, comparison


def _device(rank: int, operator: str, parts: Sequence[Summary]) -> SuspectDevice:
    """A server names the first few devices that were wrong, in the words of its blame."""
    said = " ".join(f.blame_message for p in parts for f in p.findings if f.operator == operator)
    places = set(re.findall(rf"\brank {rank} \((\S+?)(?: on (\S+?))?\)", said))
    device, host = places.pop() if len(places) == 1 else ("", "")
    return SuspectDevice(rank, host or None, device or None)


def _accuse(
    suspects: list[SuspectDevice], device: SuspectDevice, operator: str, found: Comparison
) -> None:
    """Add a suspect, or add to the one that its rank has."""
    known = next((suspect for suspect in suspects if suspect.rank == device.rank), None)
    if known:
        suspects.remove(known)
    before = known or device
    suspect = replace(
        before,
        operators=[*before.operators, operator],
        errors=before.errors + found.errors,
        checked=before.checked + found.trials,
        peers_errors=before.peers_errors + found.peers_errors,
        peers_checked=before.peers_checked + found.peers_trials,
        repeats=False,
    )
    message = (
        f"{_place(device)} is wrong in {listed(suspect.operators)}, unlike its peers on all "
        f"servers. It failed {suspect.errors:,} of {several(suspect.checked, 'API call')} that "
        f"they also ran, and they {suspect.peers_errors:,} of {suspect.peers_checked:,}; it does "
        "not repeat on the same inputs. Move the job off it"
    )
    suspects.append(replace(suspect, message=message))


def _blamed(finding: Finding, devices: list[SuspectDevice]) -> Finding:
    message = (
        f"blame the device: {', '.join(map(_place, devices))}, whose peers on all servers ran the "
        "same modules and shapes; it does not repeat on the same inputs"
    )
    if others := len(finding.ranks) - len(devices):
        message += f"; it is too early to tell for {several(others, 'other rank')}"
    return replace(finding, blame="device", blame_message=message)


def _place(device: SuspectDevice) -> str:
    where = " on ".join(filter(None, (device.device, device.host)))
    return f"rank {device.rank} ({where})" if where else f"rank {device.rank}"
