import pytest
import torch

from probe_server.verdict.outcome import worst
from tests.support.recorder import cpu, record, rows_of
from tests.support.wire import negation


class Verdict:
    def __init__(self, rows):
        self.rows = rows
        self.status = worst(row.status for row in rows).value
        self.message = " ".join(row.message for row in rows)


def _verdict(operator, *args, kernel=None, flags=(), method=(), **kwargs):
    """Judge `operator(*args, **kwargs)` as computed by `kernel`, or else by the CPU."""
    device = cpu if kernel is None else lambda _, args, kwargs: kernel(*args, **kwargs)
    calls = record(lambda: operator(*args, **kwargs), device)
    for call in calls:
        call.precision.update(flags)
    return Verdict([row for call in calls for row in rows_of(call, **dict(method))])


@pytest.fixture(scope="session")
def verdict():
    return _verdict


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def call():
    """The record of a call that passes."""
    return negation()
