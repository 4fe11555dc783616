"""Lookups and writes in tables that are too large to send whole."""

from unittest import mock

import torch

from probe_agent.pytorch.online import row_gather
from tests.cann import control
from tests.npu.jobs.lagging import deliver, stalled
from tests.npu.jobs.stage import perform
from tests.npu.jobs.ways import outside_the_agent

ROWS = [7, 4000, 7, 8191]


def numbered(*shape):
    """Return a table of 32 MiB, made by no call that is checked."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return torch.rand(shape).npu()


def first_copy():
    """It allocates the pool."""
    numbered(4).sin()


def lookups():
    table, rows = numbered(8192, 1024), torch.tensor(ROWS).npu()
    short = rows.int()
    with stalled() as blocked:
        found = [torch.embedding(table, rows, 5), table.index_select(0, short), table[rows - 8192]]
    return all(each.cpu().equal(found[0].cpu()) for each in found), blocked


def writes():
    cache, rows = numbered(2, 4, 8192, 128), torch.tensor(ROWS[1:]).npu()
    new = torch.rand(2, 4, 3, 128).npu()
    cache.index_copy_(2, rows, new)  # torch_npu's own code for it waits.
    with stalled() as blocked:
        cache[:, :, rows] = new
        cache.index_add_(2, rows, new)
        cache.scatter_(2, rows.view(3, 1).expand_as(new), new)
    return bool(cache[:, :, rows].cpu().equal(new.cpu())), blocked


def changed_and_freed():
    """Return the device's memory that pending calls hold."""
    rows, before = torch.tensor(ROWS).npu(), torch.npu.memory_allocated()
    table = numbered(8192, 1024)
    with stalled() as blocked:
        torch.embedding(table, rows)
        with outside_the_agent():
            table.zero_(), rows.zero_()
        del table
        return torch.npu.memory_allocated() - before, blocked


def many_rows():
    """The table goes whole. Return the kernels that ran."""
    table, rows = numbered(8192, 1024), torch.arange(0, 8192, 4).npu()
    before = control.counters().kernels
    torch.embedding(table, rows)
    return control.counters().kernels - before


def filled():
    table = torch.empty(1 << 15, 1 << 10, dtype=torch.float16, device="npu")
    with stalled() as blocked:
        table.uniform_()
    return blocked


def faulty():
    table, rows = numbered(8192, 1024), torch.tensor(ROWS).npu()
    with stalled() as blocked:
        with control.planted("aclnnEmbedding", "aclnnIndexPutImpl"):
            table[rows[1:]] = torch.embedding(table, rows)[1:]
        with control.planted("aclnnIndex"):
            table[rows]
        with control.planted("aclnnIndexSelect"):
            table.index_select(0, rows)
    return blocked


def out_of_memory():
    table, rows = numbered(8192, 1024), torch.tensor(ROWS).npu()
    with mock.patch.object(row_gather, "_gather", side_effect=torch.cuda.OutOfMemoryError):
        torch.embedding(table, rows)


def faulty_gathers():
    """The cache is empty, so its ends do not show the fault."""
    cache, rows, new = numbered(8192, 1024), torch.tensor(ROWS[:2]).npu(), numbered(2, 1024)
    with outside_the_agent():
        cache.zero_()
    with stalled():
        for fault in "aclnnIndex", "aclnnRemainderTensorScalar":
            with control.planted(fault):
                cache.index_copy_(0, rows, new)


def after_faulty_gathers():
    table, rows = numbered(8192, 1024), torch.tensor(ROWS).npu()
    deliver()
    with control.planted("aclnnIndex"):
        torch.embedding(table, rows)


if __name__ == "__main__":
    scenes = first_copy, lookups, writes, changed_and_freed, many_rows, filled, faulty
    scenes += out_of_memory, faulty_gathers, after_faulty_gathers
    perform({scene.__name__: scene for scene in scenes})
