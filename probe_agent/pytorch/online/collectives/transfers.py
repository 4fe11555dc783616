"""What each collective operator sends and receives, from its arguments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from probe_agent.online.gaps import Unreadable
from probe_proto.collectives import Kind


class Cut(NamedTuple):
    """A tensor whose elements, in logical order, are equal pieces for or from consecutive ranks."""

    tensor: torch.Tensor
    pieces: int = 1


# One list of cuts has a piece for each peer. A coalesced call has several such lists.
Side = list[list[Cut]]


@dataclass
class Transfer:
    """One rank's tensors in a collective, or in one message."""

    kind: Kind
    sent: Side = field(default_factory=list)
    received: Side = field(default_factory=list)
    root: int = 0
    reduction: Any = None  # The operator's argument.
    is_over: bool = False  # Whether its buffers already hold the result.


class Place(NamedTuple):
    """This rank's, in its group."""

    position: int
    size: int


class Message(NamedTuple):
    """A send or a receive."""

    sends: bool
    peer: int  # Its index in the group.
    tag: int
    tensors: Sequence[torch.Tensor]
    is_over: bool = False

    def transfer(self) -> Transfer:
        side = _whole([_only(self.tensors)])
        if self.sends:
            return Transfer(Kind.SEND, side)
        return Transfer(Kind.SEND, received=side, is_over=self.is_over)


def tensors_of(side: Side) -> list[torch.Tensor]:
    return [cut.tensor for cuts in side for cut in cuts]


def _only(values: Sequence[Any]) -> Any:
    if len(values) != 1:
        raise Unreadable("it has a tensor for each of several devices")
    return values[0]


def _whole(tensors: Sequence[torch.Tensor]) -> Side:
    return [[Cut(tensor)] for tensor in tensors]


def _listed(tensors: Sequence[torch.Tensor]) -> Side:
    return [[Cut(tensor) for tensor in tensors]]


def _even(tensors: Sequence[torch.Tensor], place: Place) -> Side:
    if any(tensor.numel() % place.size for tensor in tensors):
        raise Unreadable("its tensor does not divide among the ranks")
    return [[Cut(tensor, place.size)] for tensor in tensors]


def _split(tensor: torch.Tensor, sizes: Sequence[int], place: Place) -> Side:
    if not sizes:
        return _even([tensor], place)
    if not tensor.dim() or sum(sizes) > len(tensor):
        raise Unreadable("its splits do not fit its tensor")
    return _listed(tensor[: sum(sizes)].split(list(sizes)))


def _all_reduce(tensors: Sequence[torch.Tensor], reduction: Any) -> Transfer:
    return Transfer(Kind.ALL_REDUCE, _whole(tensors), _whole(tensors), reduction=reduction)


def _rooted(kind: Kind, place: Place, root: int, of_root: Side, of_others: Side) -> Transfer:
    """`of_root` is what only the root has, and `of_others` is what goes to it or comes from it."""
    of_root = of_root if place.position == root else []
    if kind in (Kind.BROADCAST, Kind.SCATTER):
        return Transfer(kind, of_root, of_others, root)
    return Transfer(kind, of_others, of_root, root)


def _broadcast(place: Place, args: Sequence[Any]) -> Transfer:
    side, root = _whole([_only(args[0])]), args[2]
    return _rooted(Kind.BROADCAST, place, root, side, [] if place.position == root else side)


def _reduce(place: Place, args: Sequence[Any]) -> Transfer:
    side = _whole([_only(args[0])])
    transfer = _rooted(Kind.REDUCE, place, args[3], side, side)
    transfer.reduction = args[2]
    return transfer


def _gather(place: Place, args: Sequence[Any]) -> Transfer:
    outputs = _listed(args[0][0]) if args[0] else []
    return _rooted(Kind.GATHER, place, args[3], outputs, _whole([_only(args[1])]))


def _scatter(place: Place, args: Sequence[Any]) -> Transfer:
    inputs = _listed(args[1][0]) if args[1] else []
    return _rooted(Kind.SCATTER, place, args[3], inputs, _whole([_only(args[0])]))


def _all_to_all_by_matrix(place: Place, args: Sequence[Any]) -> Transfer:
    """The matrix has a line for each sender, of the elements that it has for each receiver."""
    output, source, counts = args[:3]
    if not (output.is_contiguous() and source.is_contiguous()):
        raise Unreadable("its tensors are not contiguous")
    at, size = place
    sent = _split(source.view(-1), counts[at * size : (at + 1) * size], place)
    return Transfer(Kind.ALL_TO_ALL, sent, _split(output.view(-1), counts[at::size], place))


_GATHER, _SCATTER, _EXCHANGE = Kind.ALL_GATHER, Kind.REDUCE_SCATTER, Kind.ALL_TO_ALL
# By operator. Each takes its positional arguments, and raises Unreadable.
COLLECTIVES: dict[str, Callable[[Place, Sequence[Any]], Transfer]] = {
    "c10d.allreduce_": lambda _, a: _all_reduce([_only(a[0])], a[2]),
    "c10d.allreduce_coalesced_": lambda _, a: _all_reduce(a[0], a[2]),
    "c10d.reduce_": _reduce,
    "c10d.broadcast_": _broadcast,
    "c10d.gather_": _gather,
    "c10d.scatter_": _scatter,
    "c10d.allgather_": lambda _, a: Transfer(_GATHER, _whole([_only(a[1])]), _listed(a[0][0])),
    "c10d._allgather_base_": lambda p, a: Transfer(_GATHER, _whole([a[1]]), _even([a[0]], p)),
    "c10d.allgather_coalesced_": lambda _, a: Transfer(
        _GATHER, _whole(a[1]), [_listed(each)[0] for each in zip(*a[0], strict=False)]
    ),
    "c10d.allgather_into_tensor_coalesced_": lambda p, a: Transfer(
        _GATHER, _whole(a[1]), _even(a[0], p)
    ),
    "c10d.reduce_scatter_": lambda _, a: Transfer(
        _SCATTER, _listed(_only(a[1])), _whole(a[0]), reduction=a[3]
    ),
    "c10d._reduce_scatter_base_": lambda p, a: Transfer(
        _SCATTER, _even([a[1]], p), _whole([a[0]]), reduction=a[3]
    ),
    "c10d.reduce_scatter_tensor_coalesced_": lambda p, a: Transfer(
        _SCATTER, _even(a[1], p), _whole(a[0]), reduction=a[3]
    ),
    "c10d.alltoall_": lambda _, a: Transfer(_EXCHANGE, _listed(a[1]), _listed(a[0])),
    "c10d.alltoall_base_": lambda p, a: Transfer(
        _EXCHANGE, _split(a[1], a[4], p), _split(a[0], a[3], p)
    ),
    # These have the arguments of the methods of torch_npu's backend that launch them.
    "npu_custom_dist.wrap_allgather_base_uneven_inner": lambda p, a: Transfer(
        _GATHER, _whole([a[1]]), _split(a[0], a[2], p)
    ),
    "npu_custom_dist.wrap_reduce_scatter_base_uneven_inner": lambda p, a: Transfer(
        _SCATTER, _split(a[1], a[2], p), _whole([a[0]]), reduction=a[3].reduceOp
    ),
    "npu_custom_dist.wrap_alltoallvc_inner": _all_to_all_by_matrix,
}
ANY_SENDER = -1
FROM_ANY_RANK = "c10d.recv_any_source_"  # Once it is over, its sender follows its arguments.
MESSAGES: dict[str, Callable[[Sequence[Any]], list[Message]]] = {
    "c10d.send": lambda a: [Message(True, a[2], a[3], a[0])],
    "c10d.recv_": lambda a: [Message(False, a[2], a[3], a[0])],
    FROM_ANY_RANK: lambda a: [
        Message(False, a[3] if a[3:] else ANY_SENDER, a[2], a[0], bool(a[3:]))
    ],
    "npu_custom_dist.wrap_batch_isend_irecv_inner": lambda a: [
        Message("send" in kind, peer, 0, [tensor])
        for kind, tensor, peer in zip(*a[:3], strict=True)
    ],
}
