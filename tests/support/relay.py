"""A link between two ports on loopback that can be cut, frozen or taken down."""

import contextlib
import socket
import threading


class Relay:
    def __init__(self, address):
        host, _, port = address.rpartition(":")
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = set()
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.up = True
        self.flowing = threading.Event()
        self.flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Break every connection, losing whatever is on its way."""
        for end in list(self._sockets):
            _shut(end)

    def close(self):
        _shut(self._listener)
        self._listener.close()
        self.cut()
        self.flowing.set()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._join, args=(near,), daemon=True).start()

    def _join(self, near):
        with near, contextlib.suppress(OSError):
            if self.up:
                with socket.create_connection(self._target) as far:
                    self._sockets |= {near, far}
                    back = threading.Thread(target=self._pump, args=(far, near), daemon=True)
                    back.start()
                    self._pump(near, far)
                    back.join()
                    self._sockets -= {near, far}

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.flowing.wait()
                sink.sendall(data)
        _shut(source)
        _shut(sink)


def _shut(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
