"""A call of each collective on known values, and faults that gloo can be made to have in it."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from probe_agent.pytorch import compat

ROWS, COLUMNS = 12, 150  # Any group of up to four ranks divides the rows.
# gloo serves this key too, whatever the tensors' device. Calling the CPU's kernel by `call_boxed`
# would hold the GIL and wait for gloo's lock, under which a thread of gloo's may ask for the GIL.
_SOUND = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)


def values(rank, dtype, seed=0):
    numbers = np.random.default_rng([rank, seed]).standard_normal((ROWS, COLUMNS))
    with compat.hidden():
        return torch.from_numpy(numbers if dtype.is_floating_point else numbers * 50).to(dtype)


def blank(like, rows=ROWS):
    with compat.hidden():
        return like.new_ones(rows, COLUMNS)


def all_reduce_coalesced(x, me, size):
    with dist._coalescing_manager():
        dist.all_reduce(x[:5])
        dist.all_reduce(x[5:])


def all_gather_coalesced(x, me, size):
    outputs = [[blank(x, 5), blank(x, 7)] for _ in range(size)]
    dist.group.WORLD.allgather_coalesced(outputs, [x[:5], x[5:]]).wait()


def all_to_all_uneven(x, me, size):
    sent = [(me + other) % 3 + 1 for other in range(size)]
    dist.all_to_all_single(blank(x, sum(sent)), x[: sum(sent)], sent, sent)


def send_and_receive(x, me, size):
    if me < 2:
        dist.recv(blank(x), 0) if me else dist.send(x, 1)


def batch(x, me, size):
    calls = [
        dist.P2POp(dist.isend, x, (me + 1) % size),
        dist.P2POp(dist.irecv, blank(x), (me - 1) % size),
    ]
    for work in dist.batch_isend_irecv(calls):
        work.wait()


def waited(*results):
    return [functional.wait_tensor(each) for each in results]


class Collective(NamedTuple):
    """`run` takes this rank's values, its rank and the size. Rank 1 always receives something."""

    operator: str
    run: Callable
    sums: bool = False


def pieces(x, size):
    return list(x.chunk(size))


COLLECTIVES = {
    "all_reduce": Collective("allreduce_", lambda x, *_: dist.all_reduce(x), True),
    "all_reduce_async": Collective(
        "allreduce_", lambda x, *_: dist.all_reduce(x, async_op=True).wait(), True
    ),
    "all_reduce_future": Collective(
        "allreduce_", lambda x, *_: dist.all_reduce(x, async_op=True).get_future().wait(), True
    ),
    "all_reduce_coalesced": Collective("allreduce_coalesced_", all_reduce_coalesced, True),
    "reduce": Collective("reduce_", lambda x, *_: dist.reduce(x, 1), True),
    "reduce_scatter": Collective(
        "reduce_scatter_",
        lambda x, _, n: dist.reduce_scatter(blank(x, ROWS // n), pieces(x, n)),
        True,
    ),
    "reduce_scatter_tensor": Collective(
        "_reduce_scatter_base_",
        lambda x, _, n: dist.group.WORLD._reduce_scatter_base(blank(x, ROWS // n), x).wait(),
        True,
    ),
    "broadcast": Collective("broadcast_", lambda x, *_: dist.broadcast(x, 0)),
    "all_gather": Collective(
        "allgather_", lambda x, _, n: dist.all_gather([blank(x) for _ in range(n)], x)
    ),
    "all_gather_tensor": Collective(
        "_allgather_base_",
        lambda x, _, n: dist.group.WORLD._allgather_base(blank(x, ROWS * n), x).wait(),
    ),
    "all_gather_coalesced": Collective("allgather_coalesced_", all_gather_coalesced),
    "gather": Collective(
        "gather_",
        lambda x, me, n: dist.gather(x, [blank(x) for _ in range(n)] if me == 1 else None, 1),
    ),
    "scatter": Collective(
        "scatter_",
        lambda x, me, n: dist.scatter(blank(x, ROWS // n), None if me else pieces(x, n), 0),
    ),
    "all_to_all": Collective(
        "alltoall_", lambda x, _, n: dist.all_to_all(pieces(blank(x), n), pieces(x, n))
    ),
    "all_to_all_single": Collective(
        "alltoall_base_", lambda x, *_: dist.all_to_all_single(blank(x), x)
    ),
    "all_to_all_uneven": Collective("alltoall_base_", all_to_all_uneven),
    "send": Collective("recv_", send_and_receive),
    "batch_isend_irecv": Collective("recv_", batch),
    "functional_all_reduce": Collective(
        "allreduce_", lambda x, *_: waited(functional.all_reduce(x, "sum", dist.group.WORLD)), True
    ),
    "functional_all_gather": Collective(
        "allgather_into_tensor_coalesced_",
        lambda x, *_: waited(
            *functional.all_gather_into_tensor_coalesced([x[:5], x[5:]], dist.group.WORLD)
        ),
    ),
    "functional_reduce_scatter": Collective(
        "reduce_scatter_tensor_coalesced_",
        lambda x, *_: waited(
            *functional.reduce_scatter_tensor_coalesced([x], "sum", [0], dist.group.WORLD)
        ),
        True,
    ),
}


class Damage(NamedTuple):
    """What a fault has at hand: the right result, and what belongs with it, all of one shape."""

    right: torch.Tensor
    before: torch.Tensor
    of_rank_0: torch.Tensor | None  # Its share of a sum.


def one_element(damage):
    wrong = damage.right.clone()
    wrong[len(wrong) // 2 + 1] += 2
    return wrong


FAULTS = {
    "scaled": lambda damage: damage.right * 1.02,
    "one_element": one_element,
    "stale": lambda damage: damage.before,
    "wrong_order": lambda damage: damage.right.roll(len(damage.right) // dist.get_world_size()),
    "low_precision": lambda damage: damage.right.to(
        torch.bfloat16 if damage.right.dtype is torch.float32 else torch.float8_e4m3fn
    ).to(damage.right.dtype),
}
FAULTS_OF_SUMS = {
    "left_out": lambda damage: damage.right - damage.of_rank_0,
    "counted_twice": lambda damage: damage.right + damage.of_rank_0,
}


@contextlib.contextmanager
def planted(operator, fault, of_rank_0):
    """Have gloo's kernel give this rank a wrong result. The first argument holds the outputs."""
    overload = getattr(torch.ops.c10d, operator).default

    def faulty(*args):
        with compat.hidden():
            outputs = torch.utils._pytree.tree_leaves(args[0])
            before = torch.cat([each.flatten() for each in outputs])
            result = overload.redispatch(_SOUND, *args)
            dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
            right = torch.cat([each.flatten() for each in outputs])
            share = of_rank_0.flatten()
            share = share if len(share) == len(right) else share[len(right) :][: len(right)]
            wrong = fault(Damage(right, before, share)).split([each.numel() for each in outputs])
            for output, piece in zip(outputs, wrong, strict=True):
                output.copy_(piece.view(output.shape))
        (done := torch.futures.Future()).set_result(outputs)
        work = torch._C._distributed_c10d._create_work_from_future(done).boxed()
        return (result[0], work) if isinstance(result, tuple) else work

    with torch.library._scoped_library("c10d", "IMPL") as library:
        library.impl(overload, faulty, "CPU")
        yield
