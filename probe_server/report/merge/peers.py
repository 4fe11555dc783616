"""Compares a rank with its peers on other servers, which were never asked for trials.

The job's own calls stand in for those. Two things keep a rank's data from accusing its device: the
fault must not repeat on the same inputs, and only calls of one module, dtype and shape are
compared.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from probe_server.report.devices import blame, blame_wording
from probe_server.report.devices.blame import Comparison, Evidence
from probe_server.report.page.details import ERROR, SKIP, DetailRow
from probe_server.report.summary import Device, Finding, Summary, SuspectDevice

_MOST_TESTED = 32  # Of one operator's ranks.


def with_suspects(whole: Summary, rows: Iterable[DetailRow]) -> Summary:
    """Add the devices that stand apart in all servers' rows, which are read only if need be."""
    open_ = {f.operator for f in whole.findings if f.blame == "undecided" and f.repeats is False}
    if not open_:
        return whole
    evidence = _evidence(rows, open_)
    suspects, findings = list(whole.suspect_devices), []
    for finding in whole.findings:
        tested = _apart(finding, evidence.get(finding.operator, {}))
        apart = [(_device(rank, finding), found) for rank, found in tested]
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


def _device(rank: int, finding: Finding) -> Device:
    """A rank that was wrong on several devices, as after a restart, has none named."""
    known = {device for device in finding.devices if device.rank == rank}
    return known.pop() if len(known) == 1 else Device(rank)


def _accuse(
    suspects: list[SuspectDevice], device: Device, operator: str, found: Comparison
) -> None:
    """Add a suspect, or add to the one that its rank has."""
    known = next((suspect for suspect in suspects if suspect.rank == device.rank), None)
    if known:
        suspects.remove(known)
    before = known or SuspectDevice(**vars(device))
    suspect = replace(
        before,
        operators=[*before.operators, operator],
        errors=before.errors + found.errors,
        checked=before.checked + found.trials,
        peers_errors=before.peers_errors + found.peers_errors,
        peers_checked=before.peers_checked + found.peers_trials,
        repeats=False,
    )
    suspects.append(replace(suspect, message=blame_wording.of_suspect_across_servers(suspect)))


def _blamed(finding: Finding, devices: list[Device]) -> Finding:
    message = blame_wording.of_devices_across_servers(devices, finding)
    return replace(finding, blame="device", blame_message=message)
