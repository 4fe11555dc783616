import uuid
from contextlib import contextmanager

import pytest
import torch

from probe_agent import Agent


@pytest.fixture
def checked(shared_server):
    """Return a context manager that runs an agent in this process, and then has its `results`."""

    @contextmanager
    def run(coverage="all", **options):
        name, server = uuid.uuid4().hex, shared_server
        with Agent(server.address, server.tls, job_id=name, coverage=coverage, **options) as agent:
            yield agent
        agent.results = server.job(name)

    return run


@pytest.fixture
def dynamo():
    """A compiler that has compiled nothing."""
    from torch._inductor.codecache import PyCodeCache

    torch.manual_seed(0)
    torch._dynamo.reset()
    PyCodeCache.cache_clear()
    yield
    torch._dynamo.reset()
