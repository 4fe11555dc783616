"""Ways to use collectives rightly and wrongly, on at least three ranks."""

from unittest import mock

import torch
import torch.distributed as dist

from tests.collectives import training
from tests.collectives.calls import blank, values
from tests.support import backends

Op = dist.ReduceOp


def mine(dtype=torch.float32):
    return values(dist.get_rank(), dtype)


def unfinished(use, launch=lambda x: dist.all_reduce(x, async_op=True)):
    """Rank 0 uses its buffer, and only then lets the other ranks begin."""
    store, x = dist.distributed_c10d._get_default_store(), mine()
    if dist.get_rank():
        store.wait([use.__name__])
    work = launch(x)
    if not dist.get_rank():
        use(x)
        store.set(use.__name__, "used")
    work.wait()


def every_reduction():
    for dtype in torch.float16, torch.bfloat16, torch.float32, torch.float64:
        for op in Op.SUM, Op.AVG, Op.PRODUCT, Op.MIN, Op.MAX:
            dist.all_reduce(mine(dtype), op)
    for dtype in torch.int8, torch.uint8, torch.int32, torch.int64:
        for op in Op.SUM, Op.PRODUCT, Op.MIN, Op.MAX, Op.BAND, Op.BOR, Op.BXOR:
            dist.all_reduce(mine(torch.int32).to(dtype), op)
    dist.all_reduce(mine() > 1)
    dist.all_reduce(torch.view_as_complex(mine().view(-1, 2)))
    dist.all_reduce(torch.tensor(1.5))
    dist.all_reduce(torch.empty(0))


def inputs_that_are_not_finite():
    x = mine(torch.float16) * 12000
    x[dist.get_rank(), :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    dist.all_reduce(x)


def subgroups():
    for ranks in [0, 2], [1, 2]:
        group = dist.new_group(ranks)
        if dist.get_rank() in ranks:
            dist.all_reduce(mine(), group=group)
            dist.broadcast(mine(), 2, group=group)


def messages_with_tags():
    if dist.get_rank() == 0:
        works = [dist.isend(values(tag, torch.float32), 1, tag=tag) for tag in (1, 2)]
    else:
        works = [dist.irecv(mine(), 0, tag=tag) for tag in (2, 1) if dist.get_rank() == 1]
    for work in works:
        work.wait()


def objects():
    dist.all_gather_object([None] * dist.get_world_size(), "x" * dist.get_rank())


def harmless_uses():
    def reads_the_input(x):
        x.sum()

    def writes_beside_it(x):
        x[6:].add_(1)
        torch.zeros_like(x)

    outputs = [blank(mine()) for _ in range(dist.get_world_size())]
    unfinished(reads_the_input, lambda x: dist.all_gather(outputs, x, async_op=True))
    unfinished(writes_beside_it, lambda x: dist.all_reduce(x[:6], async_op=True))


def waits_of_other_kinds():
    work = dist.all_reduce(x := mine(), async_op=True)
    while not work.is_completed():
        pass
    x.numpy()[:] = 0
    work = dist.all_reduce(x := mine(), async_op=True)
    dist.barrier()
    x.div_(2)
    work.wait()


def hook_that_divides_afterwards():
    def reduce(state, bucket):
        summed = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        return summed.then(lambda done: done.value()[0].data.div_(dist.get_world_size()))

    train_with(reduce)


def train_with(hook):
    model = torch.nn.parallel.DistributedDataParallel(training.network(torch.float32))
    model.register_comm_hook(None, hook)
    model(torch.ones(2, training.WIDTH)).sum().backward()


def uneven_inputs():
    """Rank 0 runs out of data. It launches all its buckets before the others have any."""
    store, network = dist.distributed_c10d._get_default_store(), training.network(torch.float32)
    options = {"bucket_cap_mb": 1e-6, "find_unused_parameters": True}
    model = torch.nn.parallel.DistributedDataParallel(network, **options)

    def wait(future, original=torch._C.Future.wait):
        store.set("all buckets", "launched")
        return original(future)

    with mock.patch.object(torch._C.Future, "wait", wait), model.join():
        if dist.get_rank():
            loss = model(torch.ones(2, training.WIDTH)).sum()
            store.wait(["all buckets"])
            loss.backward()
    dist.barrier()  # DDP never waits for some of those calls.


def written_in_flight():
    def divides(x):
        x.div_(2)

    unfinished(divides)


def read_in_flight():
    def reads_the_result(x):
        x.sum()

    unfinished(reads_the_result)


def strides_ignored():
    dist.broadcast(mine()[:, 1], 0)


def damaged_by_a_hook():
    def damage(done):
        if dist.get_rank() == 1:
            done.value()[0].numpy()[5] = 1
        return done.value()[0]

    def reduce(state, bucket):
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(damage)

    train_with(reduce)


def miscompiled():
    """One rank's graph has the wrong activation, and the others get a wrong sum from it."""
    swap = {torch.ops.aten.tanh.default: torch.erf} if dist.get_rank() == 1 else {}
    backend = backends.ahead_of_time(swap, compiler=backends.piecewise)
    torch._dynamo.reset()
    training.tensor_parallel(torch.float32, lambda model: torch.compile(model, backend=backend))


def from_any_rank():
    for _ in range(2):
        dist.send(mine(), 0, tag=8) if dist.get_rank() else [dist.recv(mine(), tag=8) for _ in "ab"]
    dist.barrier()  # Or one of those could receive the next message.
    if dist.get_rank() < 2:
        dist.send(mine() + 1, 0, tag=8) if dist.get_rank() else dist.recv(mine(), 1, tag=8)


def from_any_rank_at_once():
    if dist.get_rank():
        dist.send(mine(), 0, tag=9)
    else:
        for work in [dist.irecv(mine(), tag=9) for _ in range(2)]:
            work.wait()


def sparse():
    dist.all_reduce(torch.eye(2).to_sparse())


HEALTHY = (
    every_reduction, inputs_that_are_not_finite, subgroups, messages_with_tags, objects,
    harmless_uses, waits_of_other_kinds, hook_that_divides_afterwards, from_any_rank,
    uneven_inputs,
)  # fmt: skip
OTHERS = (
    written_in_flight,
    read_in_flight,
    strides_ignored,
    damaged_by_a_hook,
    miscompiled,
    from_any_rank_at_once,
    sparse,
)
