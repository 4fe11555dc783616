"""What a report says of a finding's blame, and of a suspect device."""

from collections.abc import Sequence

from probe_proto import indices
from probe_server.report.devices.blame import Comparison, Evidence
from probe_server.report.summary import Device, Finding, SuspectDevice
from probe_server.report.wording import listed, named, several

OF_FORMULA = (
    "blame the formula: its whole gradient is wrong, and none of its kernels was seen to be, "
    "so another device will not help"
)
_MOST_NAMED = 4
_REPEATS = {
    True: "it repeats on the same inputs",
    False: "it does not repeat on the same inputs",
    None: "whether it repeats on the same inputs is not known",
}
_TRY_ELSEWHERE = "run the reproducer on that device and on another"


def of_suspect(suspect: SuspectDevice) -> str:
    return (
        f"{_place(suspect)} is wrong in {listed(suspect.operators)}, where its peers are right. "
        f"On like inputs it failed {suspect.trials_wrong:,} of {several(suspect.trials, 'trial')}, "
        f"and they {suspect.peers_trials_wrong:,} of {suspect.peers_trials:,}; "
        f"{_REPEATS[suspect.repeats]}. Move the job off it"
    )


def of_suspect_across_servers(suspect: SuspectDevice) -> str:
    return (
        f"{_place(suspect)} is wrong in {listed(suspect.operators)}, unlike its peers on all "
        f"servers. It failed {suspect.errors:,} of {several(suspect.checked, 'API call')} that "
        f"they also ran, and they {suspect.peers_errors:,} of {suspect.peers_checked:,}; "
        f"{_REPEATS[suspect.repeats]}. Move the job off it"
    )


def of_kernel(devices: int, repeats: bool | None) -> str:
    return f"blame the kernel: {devices:,} devices share the fault, and {_REPEATS[repeats]}"


def of_devices(
    suspects: Sequence[Evidence], others: Sequence[Evidence], repeats: bool | None
) -> str:
    text = f"blame the device: {_places(suspects)}, whose peers do not share the fault"
    rest = f"; it is too early to tell for {_places(others)}" if others else ""
    return f"{text}; {_REPEATS[repeats]}{rest}"


def of_devices_across_servers(suspects: Sequence[Device], finding: Finding) -> str:
    others = len(finding.ranks) - len(suspects)
    rest = f"; it is too early to tell for {several(others, 'other rank')}" if others else ""
    return (
        f"blame the device: {_places(suspects)}, whose peers on all servers ran the same modules "
        f"and shapes; {_REPEATS[finding.repeats]}{rest}"
    )


def of_doubt(
    erring: Sequence[Evidence], has_peers: bool, trials: Comparison, repeats: bool | None
) -> str:
    """`trials` are those of the first device that was wrong."""
    if not has_peers:
        why = "no other device was seen to run it"
    elif not trials.trials:
        why = "no other device has run it on like inputs"
    elif repeats and not trials.errors:
        why = "that device is right on random inputs, so the fault depends on its data"
    else:
        why = (
            f"on like inputs rank {erring[0].rank} failed {trials.errors:,} of "
            f"{several(trials.trials, 'trial')}, and its peers {trials.peers_errors:,} of "
            f"{trials.peers_trials:,}"
        )
    return _undecided(_places(erring), why, repeats)


def of_several_servers(finding: Finding, passed: int, repeats: bool | None) -> str:
    """`passed` counts the calls at servers that found no error in the operator."""
    where = named("rank", indices.spans_of(finding.ranks))
    why = "ranks on different servers are not tried on like inputs"
    if passed:
        where += f" in {finding.count:,} of {several(finding.checked - passed, 'call')}"
        where += f", and in none of {passed:,} on other servers' ranks"
    return _undecided(where, why, repeats)


def _undecided(where: str, why: str, repeats: bool | None) -> str:
    return (
        f"too early to tell the kernel from the device: it is wrong on {where}, but {why}; "
        f"{_REPEATS[repeats]}. To settle it, {_TRY_ELSEWHERE}"
    )


def _places(devices: Sequence[Evidence | Device]) -> str:
    rest = len(devices) - _MOST_NAMED
    return ", ".join(map(_place, devices[:_MOST_NAMED])) + (f" and {rest:,} more" * (rest > 0))


def _place(one: Evidence | Device) -> str:
    where = " on ".join(filter(None, (one.device, one.host)))
    return f"rank {one.rank} ({where})" if where else f"rank {one.rank}"
