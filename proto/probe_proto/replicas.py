"""One rank's checksums of the parameters that other ranks are meant to hold too."""

from dataclasses import dataclass

OPERATOR = "replica.parameters"
KIND = "replica"  # Of the `Part` that says which ranks are compared, and when.
# `Call.unreadable` of such a call, which is all that an older server reads of it.
NEEDS_PEERS = "replicas cannot be compared from one rank's data"


@dataclass
class Replica:
    """The parameters just before an update. probe.proto describes the fields."""

    names: tuple[str, ...]
    checksums: tuple[int, ...]
    declared: bool = True
    anchors: tuple[int, ...] = ()
