import random

import pytest
import torch

from probe_agent.pytorch.online import pinned_pool


@pytest.fixture
def allocations(monkeypatch):
    """The sizes of the pool's blocks. They are not pinned, which takes a device."""
    sizes, empty = [], torch.empty

    def allocate(size, pin_memory, **options):
        sizes.append(size)
        return empty(size, **options)

    monkeypatch.setattr(pinned_pool, "BLOCK_BYTES", (1 << 12, 1 << 14))
    monkeypatch.setattr(torch, "empty", allocate)
    return sizes


@pytest.mark.parametrize("seed", range(5))
def test_leases_never_overlap_and_all_memory_comes_back(allocations, seed):
    noise, pool, held, refused = random.Random(seed), pinned_pool.PinnedPool(), [], 0
    for _ in range(3000):
        if held and noise.random() < 0.45:
            lease, contents = held.pop(noise.choice([0, 0, 0, noise.randrange(len(held))]))
            assert lease.data == contents == lease.tensor.numpy().tobytes()
            lease.free = True
        elif lease := pool.reserve(size := noise.randrange(1, 3000)):
            assert lease.tensor.data_ptr() % 16 == 0
            lease.data[:] = contents = noise.randbytes(size)
            held.append((lease, contents))
        else:
            refused += 1
    for lease, _ in held:
        lease.free = True
    assert refused and pool.reserve(1 << 14) and pool.reserve(1 << 12) and not pool.reserve(1)
    assert allocations == [1 << 12, 1 << 14]


def test_a_host_that_refuses_pinned_memory_is_asked_once_for_each_block(monkeypatch):
    asked = []

    def refuse(size, **options):
        asked.append(size)
        raise RuntimeError("out of memory")

    monkeypatch.setattr(torch, "empty", refuse)
    pool = pinned_pool.PinnedPool()
    assert not any(pool.reserve(8) for _ in range(10))
    assert pool.capacity == 0 and len(asked) == len(set(asked))
