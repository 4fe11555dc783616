"""The agent's snapshot and the server's verdict in one process, with no transport between them."""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from probe_agent.online.checker import Checker
from probe_agent.online.gaps import Unreadable
from probe_agent.pytorch import operators
from probe_agent.pytorch.online.capture import Capture
from probe_agent.pytorch.online.snapshot import Snapshot
from probe_agent.settings import Settings
from probe_proto import codec
from probe_proto.call import Call, Site
from probe_server.verdict.judge import judge
from probe_server.verdict.outcome import Method, worst


def cpu(operator, args, kwargs):
    return operator(*args, **kwargs)


class Recorder(TorchDispatchMode):
    """Collects the calls made under it. `device(operator, args, kwargs)` runs each kernel."""

    def __init__(self, device=cpu):
        super().__init__()
        self.device = device
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        operator = operators.describe(func)
        if not operator.computes:
            return func(*args, **kwargs)
        ran = False
        try:
            snapshot = Snapshot(operator, args, kwargs, "cpu", set())
            result, ran = self.device(func, args, kwargs), True
            self.calls.append(snapshot.finish(Site(), result))
        except Unreadable as reason:
            self.calls.append(Call(operator.name, unreadable=str(reason)))
        return result if ran else func(*args, **kwargs)


def record(function, device=cpu):
    with Recorder(device) as recorder:
        function()
    return recorder.calls


def record_gradient_checks(function):
    """Collect those that the default unit sends, and no kernel."""
    with mock.patch.multiple(Checker, affords_extra=lambda checker, spent: True):
        return record_apis(function, unit="kernel")


def record_apis(function, unit="api"):
    """Collect what `--unit api` sends. The `Checker` is the real one, less its sidecar."""
    calls = []

    def fail(checker, error):
        raise error

    # `patch` refuses a name that `Checker` lacks, so a change of interface shows here.
    without_sidecar = mock.patch.multiple(
        Checker,
        join=lambda checker: None,
        decide=lambda checker, *call: unit == "api",
        send=lambda checker, call: calls.append(_over_the_wire(call)),  # Its bytes are borrowed.
        fail=fail,
    )
    settings = Settings(None, "", "", coverage="all", unit=unit)
    with without_sidecar:
        running = Capture(settings, launched=False, manual=True)
        try:
            running.resume()
            function()
        finally:
            running.close(withdrawn=True)
    return calls


def _over_the_wire(call):
    header, buffers = codec.encode(call)
    return codec.decode(header, b"".join(buffers))


def rows_of(call, **method):
    with torch.random.fork_rng():
        return judge(_over_the_wire(call), Method(**method))


def status_of(call, **method):
    return worst(row.status for row in rows_of(call, **method)).value
