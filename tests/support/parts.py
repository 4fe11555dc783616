"""Records of the ranks' parts in collectives, as an agent sends them."""

from probe_proto import replicas
from probe_proto.call import Call, Site
from probe_proto.collectives import NEEDS_JOIN, Kind, Part, fold, scramble
from probe_proto.replicas import Replica
from tests.support.wire import framed

GATHER = "c10d.allgather_.default"


def gathered(rank, count=0, size=2, wrong=False, run=0, since=0.0, sent_at=1.0, group="0", **more):
    """Return a part of an all-gather. Each `run` of the job gathers other values."""
    sent = [scramble(hash((run, count, sender)) % 2**32) for sender in range(size)]
    received = fold([sent[0] ^ wrong, *sent[1:]])
    part = Part(group, count, (range(size),), rank, Kind.ALL_GATHER, sent=(sent[rank],), **more)
    part.received, site = received, Site(count, f"Distributed.all_gather.{group}")
    return framed(
        Call(GATHER, site, unreadable=NEEDS_JOIN, part=part, since=since, sent_at=sent_at)
    )


def replica_call(rank, size, checksums, anchors=None, step=0):
    part = Part("replicas", step, (range(size),), rank, replicas.KIND)
    names = tuple(f"layers.{number}.weight" for number in range(len(checksums)))
    replica = Replica(names, tuple(checksums), anchors is None, tuple(anchors or ()))
    site, why = Site(step, "Replica.parameters.0"), replicas.NEEDS_PEERS
    return Call(replicas.OPERATOR, site, unreadable=why, part=part, replica=replica)
