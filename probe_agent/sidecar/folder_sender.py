"""The shared-folder transport. A call is acknowledged once its data is on that folder's disk."""

import errno
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from probe_agent.sidecar.backlog import Backlog
from probe_agent.sidecar.progress import Diagnosis, Progress
from probe_proto.files import sync_folder
from probe_proto.host import disk_room
from probe_proto.spool import PULSE_SECONDS, Manifest, StreamFolder

# A file on NFS costs milliseconds whatever its size, so they are few and large.
_SEGMENT_BYTES = 8 << 20
_GATHER_SECONDS = 0.25
_RETRY_SECONDS = 0.5


class FolderSender:
    """The transport to a shared folder. It runs on the sidecar's transport thread."""

    def __init__(
        self, path: Path, cap: int, hello: Mapping[str, Any], backlog: Backlog, progress: Progress
    ) -> None:
        self._folder = StreamFolder(path)
        self._cap = cap
        self._hello = hello
        self._backlog = backlog
        self._progress = progress
        self._announced = False
        self._renewed = 0.0
        self._checked = 0
        self._segment = bytearray()  # Kept until it is written, so that a retry is the same file.

    def run(self) -> None:
        """Return once the whole stream is in the folder."""
        while not self._backlog.delivered:
            try:
                self._step()
                self._progress.trouble = None
            except OSError as error:
                self._progress.trouble = Diagnosis(
                    f"cannot write in the shared folder {self._folder.path.parent}: "
                    f"{error.strerror}; see that it is mounted, has room and is being checked",
                    False,
                )
                time.sleep(_RETRY_SECONDS)

    def _step(self) -> None:
        folder, offset = self._folder, self._backlog.acknowledged
        if not self._announced:
            folder.path.mkdir(mode=0o700, exist_ok=True)
            folder.write_manifest(Manifest(self._hello), sync=True)
            sync_folder(folder.path.parent)
            self._announced = True
        if time.monotonic() - self._renewed > PULSE_SECONDS:
            self._renewed = time.monotonic()
            folder.renew_pulse()
        self._progress.suspects = folder.suspects()
        self._segment = self._segment or self._gather(offset)
        if not self._segment:
            return
        if offset - self._checked > self._cap:
            self._checked = folder.checked()
        if offset - self._checked > self._cap or disk_room(folder.path) < len(self._segment):
            raise OSError(errno.ENOSPC, "it holds all that this rank may put there")
        folder.write_segment(offset, self._segment, sync=True)
        self._backlog.release(offset + len(self._segment))
        self._segment = bytearray()
        self._progress.advance()

    def _gather(self, offset: int) -> bytearray:
        segment, deadline = bytearray(), time.monotonic() + _GATHER_SECONDS
        while len(segment) < _SEGMENT_BYTES and (left := deadline - time.monotonic()) > 0:
            at = offset + len(segment)
            if self._backlog.closed and at == self._backlog.committed:
                break
            segment += self._backlog.read(at, left)[1]
        return segment
