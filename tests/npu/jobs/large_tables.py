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


def faulty():
    table, rows = numbered(8192, 1024), torch.tensor(ROWS).npu()
    with control.planted("aclnnEmbedding", "aclnnIndexPutImpl"):
        table[rows[1:]] = torch.embedding(table, rows)[1:]


if __name__ == "__main__":
    perform({scene.__name__: scene for scene in (lookups, writes, faulty)})
