"""Lookups and writes in tables that are too large to send whole."""

import torch

from tests.cann import control
from tests.npu.jobs.stage import perform

ROWS = [7, 4000, 7, 8191]


def numbered(*shape):
    """Return a table of 32 MiB, made by no call that is checked."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return torch.rand(shape).npu()


def lookups():
    table, rows = numbered(8192, 1024), torch.tensor(ROWS).npu()
    found = torch.embedding(table, rows), table.index_select(0, rows), table[rows - 8192]
    return [bool(each.cpu().equal(found[0].cpu())) for each in found]


def writes():
    cache, rows = numbered(2, 4, 8192, 128), torch.tensor(ROWS[1:]).npu()
    new = torch.rand(2, 4, 3, 128).npu()
    cache.index_copy_(2, rows, new)
    cache[:, :, rows] = new
    cache.index_add_(2, rows, new)
    cache.scatter_(2, rows.view(3, 1).expand_as(new), new)
    return bool(cache[:, :, rows].cpu().equal(new.cpu()))


def waits():
    """Return the waits and the kernels of a lookup of few rows, and then of many."""
    table, counts = numbered(8192, 1024), []
    for rows in (torch.tensor(ROWS).npu(), torch.arange(0, 8192, 16).npu()):
        before = control.counters()
        torch.embedding(table, rows)
        after = control.counters()
        counts.append([after.waits - before.waits, after.kernels - before.kernels])
    return counts


def filled():
    torch.empty(1 << 15, 1 << 10, dtype=torch.float16, device="npu").uniform_()


def faulty():
    table, rows = numbered(8192, 1024), torch.tensor(ROWS).npu()
    with control.planted("aclnnEmbedding", "aclnnIndexPutImpl"):
        table[rows[1:]] = torch.embedding(table, rows)[1:]


if __name__ == "__main__":
    perform({scene.__name__: scene for scene in (lookups, writes, waits, filled, faulty)})
