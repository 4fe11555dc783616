"""The agent's snapshot and the server's verdict in one process, with no transport between them."""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from probe_agent.pytorch import capture, operators
from probe_agent.pytorch.snapshot import Snapshot
from probe_agent.read_failures import Unreadable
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


class _Collector:
    """Stands where the agent's `Checker` does, and keeps every call."""

    step, wanted, over = 0, True, False

    def __init__(self):
        self.calls = []

    def send(self, call):
        """Its bytes may be only borrowed."""
        self.calls.append(_over_the_wire(call))

    def decide(self, *call):
        return True

    def fail(self, error):
        raise error

    def __getattr__(self, other_event):
        return lambda *arguments: None


def record_apis(function):
    """Collect what `--unit api` sends."""
    collector = _Collector()
    with mock.patch.object(capture, "Checker", lambda *arguments: collector):
        running = capture.Capture(Settings(None, "", "", unit="api"), launched=False, manual=True)
    running.resume()
    try:
        function()
    finally:
        running.pause()
    return collector.calls


def _over_the_wire(call):
    header, buffers = codec.encode(call)
    return codec.decode(header, b"".join(buffers))


def rows_of(call, **method):
    with torch.random.fork_rng():
        return judge(_over_the_wire(call), Method(**method))


def status_of(call, **method):
    return worst(row.status for row in rows_of(call, **method)).value
