"""Streams and graphs. Kernels run at once; non-blocking copies and failures wait in a stream."""

import threading
from contextlib import contextmanager


class Stream:
    debug_mode = 0

    def __init__(self, device=None, priority=0):
        self.copies = []
        self.failure = None
        self.graph = None
        _streams.append(self)

    def advance(self):
        """Finish the copies that come before the next kernel."""
        while self.copies:
            self.copies.pop(0)()

    def synchronize(self):
        """A failure is raised only once, so whoever swallows it hides it for good."""
        if self.graph is not None:
            self.graph.spoiled = True
            raise RuntimeError("a stream cannot be synchronised while it captures a graph")
        if self.debug_mode == 2:
            raise RuntimeError("called a synchronizing NPU operation")
        self.advance()
        failure, self.failure = self.failure, None
        if failure:
            raise RuntimeError(f"ACL stream synchronize failed, error code:507015 ({failure})")

    def query(self):
        return not self.copies

    def wait_stream(self, other):
        self.copies.append(other.advance)

    def wait_event(self, event):
        event.wait(self)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event


class Event:
    def __init__(self, enable_timing=False):
        self._stream = None

    def record(self, stream=None):
        self._stream = stream or current_stream()

    def wait(self, stream=None):
        if self._stream is not None:
            (stream or current_stream()).wait_stream(self._stream)

    def query(self):
        return self._stream is None or self._stream.query()

    def synchronize(self):
        if self._stream is not None:
            self._stream.synchronize()


class NPUGraph:
    def __init__(self):
        self.launches = []
        self.spoiled = False

    def replay(self):
        for launch in self.launches:
            launch()


_streams = []
_default = Stream()
_thread = threading.local()


def default_stream(device=None):
    return _default


def current_stream(device=None):
    return getattr(_thread, "stream", _default)


@contextmanager
def stream(chosen):
    previous, _thread.stream = current_stream(), chosen
    try:
        yield
    finally:
        _thread.stream = previous


@contextmanager
def graph(recording):
    synchronize()
    with stream(Stream()):
        current_stream().graph = recording
        try:
            yield
        finally:
            current_stream().graph = None
    if recording.spoiled:
        raise RuntimeError("the capture was invalidated by a synchronisation")


def is_current_stream_capturing():
    return current_stream().graph is not None


def synchronize(device=None):
    for each in _streams:
        each.synchronize()
