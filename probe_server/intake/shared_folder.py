"""The second intake: follows the streams in a shared folder, or in a carried spool."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from probe_proto.errors import UsageError, WireError
from probe_proto.messages import message
from probe_proto.spool import LAST_PULSE, MANIFEST, PULSE_SECONDS, Manifest, StreamFolder
from probe_server.jobs.job import Job
from probe_server.jobs.manager import Busy, JobManager, Refusal
from probe_server.jobs.rank_stream import Connection, StreamState
from probe_server.limits import Limits
from probe_server.report.tables import printable

_POLL_SECONDS = 0.25
_SCAN_SECONDS = 0.5
# A stream that is this quiet is closed until its files change, so it holds no memory.
_QUIET_SECONDS = 5 * PULSE_SECONDS
_NO_MANIFEST = (
    f"{MANIFEST} is missing; copy the spool again. If the original has none either, its sidecar "
    "was killed before writing one, and the job must be run again"
)


def _find_streams(root: Path) -> list[Path]:
    """Return the streams' folders. `root` may be one, hold some, or hold whole spools."""
    spools = [root, *(path for path in root.glob("probe-spool-*") if not path.is_symlink())]
    folders = [path for spool in spools for path in spool.glob("rank*") if not path.is_symlink()]
    return [folder for folder in (root, *folders) if _may_be_stream(folder)]


def _may_be_stream(folder: Path) -> bool:
    try:
        with contextlib.suppress(PermissionError):  # Reading it will then say so.
            (folder / MANIFEST).lstat()
    except OSError:
        with contextlib.suppress(OSError):
            return StreamFolder(folder).lacks_manifest()
        return False
    return True


@dataclass
class FolderIntake:
    """Finds the streams under `root`, and follows each. Reading is in threads: NFS can hang."""

    root: Path
    one_job: bool
    manager: JobManager
    limits: Limits
    say: Callable[[str], None]
    stop_server: Callable[[BaseException], None]

    def __post_init__(self) -> None:
        self.without_manifest: set[Path] = set()  # The spools that have long had none.
        self._followers: dict[Path, asyncio.Task[None]] = {}
        self._empty_since = time.monotonic()

    async def run(self) -> None:
        try:
            while True:
                with contextlib.suppress(OSError):
                    paths = set(await asyncio.to_thread(_find_streams, self.root))
                    for path, task in list(self._followers.items()):
                        if task.done() and (error := task.exception()):
                            self.stop_server(error)
                        if task.done() and path not in paths:
                            del self._followers[path]
                    for path in sorted(paths - self._followers.keys()):
                        follower = _StreamFollower(path, self)
                        self._followers[path] = asyncio.ensure_future(follower.run())
                    self._check_for_streams(paths)
                await asyncio.sleep(_SCAN_SECONDS)
        finally:
            for task in self._followers.values():
                task.cancel()

    def _check_for_streams(self, paths: set[Path]) -> None:
        """Say so if nothing has come, and stop if nothing that is there can ever be checked."""
        if paths:
            self._empty_since = math.inf
        elif time.monotonic() - self._empty_since > _QUIET_SECONDS:
            self._empty_since = math.inf
            self.say(printable(f"{self.root} holds no calls so far, and the server waits for some"))
        if self.one_job and paths and paths <= self.without_manifest and self.manager.idle:
            self.stop_server(
                UsageError(printable(f"nothing in {self.root} can be checked: {_NO_MANIFEST}"))
            )


class _StreamFollower:
    """Reads one stream's folder into its job, and frees what has its verdicts."""

    def __init__(self, path: Path, intake: FolderIntake) -> None:
        self._folder = StreamFolder(path)
        self._intake = intake
        self._said = ""
        self._released = 0
        self._last_activity = time.monotonic()
        self._fingerprint: int | None = None
        self._heartbeat = b""
        self._failed = False
        self._suspects: tuple[str, ...] | None = None  # As the folder has them.

    async def run(self) -> None:
        """Return when the stream is checked or refused. Until then, whatever is wrong may mend."""
        while True:
            try:
                if await asyncio.to_thread(self._folder.lacks_manifest):
                    await self._wait_for_manifest()
                if await self._has_changed() and await self._follow():
                    return
            except Busy as reason:
                self._fingerprint, self._last_activity = None, time.monotonic()
                self._say(f"waits, because {reason}")
            except Refusal as reason:
                self._say(f"is refused by this server: {reason}")
                return
            except (OSError, WireError) as error:
                if not await asyncio.to_thread(self._folder.path.exists):
                    return
                self._failed = True
                if isinstance(error, OSError) and not self._given_up:
                    self._fingerprint = None  # NFS has passing errors, so try again unprompted.
                self._say(f"cannot be read: {_describe(error)}")
            await asyncio.sleep(_QUIET_SECONDS if self._given_up else _SCAN_SECONDS)

    async def _wait_for_manifest(self) -> None:
        """Wait, since a copy may be under way, and the manifest's name comes last."""
        self._say(f"cannot be read: {_NO_MANIFEST}")
        self._failed = True
        while await asyncio.to_thread(self._folder.lacks_manifest):
            await self._has_changed()
            if self._given_up:
                self._intake.without_manifest.add(self._folder.path)
            else:
                self._intake.without_manifest.discard(self._folder.path)
            await asyncio.sleep(_SCAN_SECONDS)
        self._intake.without_manifest.discard(self._folder.path)

    @property
    def _given_up(self) -> bool:
        return time.monotonic() - self._last_activity > self._intake.limits.rank_seconds

    async def _has_changed(self) -> bool:
        before = self._fingerprint
        self._fingerprint = await asyncio.to_thread(self._folder.fingerprint, self._failed)
        if self._failed and before not in (None, self._fingerprint):  # A copy may be under way.
            self._last_activity = time.monotonic()
        return before != self._fingerprint

    async def _follow(self) -> bool:
        """Read for as long as the stream grows. Return whether it is all checked."""
        manifest = await asyncio.to_thread(self._folder.manifest)
        if manifest.unfinished and manifest.end is not None:  # It may lag behind the segments.
            end = await asyncio.to_thread(self._folder.segments_end)
            manifest = replace(manifest, end=max(manifest.end, end))
        hello = message("Hello")(**manifest.hello)
        if manifest.end is None:  # Another server may have freed the beginning.
            hello.offset = max(hello.offset, await asyncio.to_thread(self._folder.checked))
        connection = self._intake.manager.admit(hello)
        stream, self._folder = connection.stream, StreamFolder(self._folder.path)
        try:
            await self._read(connection, manifest)
            while connection.current and not stream.idle:
                await stream.wait_for_change()
            await self._follow_command(stream.job, stream.start, manifest)
            await self._release(connection, manifest)
        except (OSError, WireError) as error:
            stream.cause = f"{self._folder.path.name} cannot be read ({_describe(error)})"
            raise
        finally:
            stream.last_tally = manifest.tally
            if stream.state is StreamState.ENDING:  # A folder waits for no acknowledgement.
                stream.state = StreamState.CONFIRMED
            connection.close(since=self._last_activity)
        if manifest.end is not None and connection.offset >= manifest.end and not stream.done:
            stream.disconnected_at = -math.inf  # The spool says that nothing follows.
        return stream.done

    async def _read(self, connection: Connection, manifest: Manifest) -> None:
        stream = connection.stream
        while connection.current and not stream.account.ended:
            if manifest.end is not None and connection.offset >= manifest.end:
                stream.cause = "its spool had no room for the last calls"
                if manifest.unfinished:
                    stream.cause = "its sidecar was killed before the last calls were in the spool"
                return
            if data := await asyncio.to_thread(self._folder.read, offset := connection.offset):
                await connection.take(offset, data[: manifest.end and manifest.end - offset])
                self._last_activity = time.monotonic()
            elif manifest.end is not None:
                raise WireError(f"the bytes from {offset} on are missing; copy the spool again")
            else:
                if self._heartbeat != (beat := await asyncio.to_thread(self._folder.pulse)):
                    self._heartbeat, self._last_activity = beat, time.monotonic()
                if time.monotonic() - self._last_activity > _QUIET_SECONDS:
                    stream.cause = "it stopped writing to the shared folder"
                    return
                await asyncio.sleep(_POLL_SECONDS)
            if not stream.account.ended:
                await self._release(connection, manifest)
                await self._tell_suspects(connection, manifest)

    async def _tell_suspects(self, connection: Connection, manifest: Manifest) -> None:
        if manifest.end is not None:  # A spool's job does not listen.
            return
        if self._suspects is None:
            self._suspects = await asyncio.to_thread(self._folder.suspects)
        suspects = tuple(self._intake.manager.suspects_for(connection.stream))
        if suspects != self._suspects:
            self._suspects = suspects
            with contextlib.suppress(OSError):  # Freeing the folder then fails too, and says so.
                await asyncio.to_thread(self._folder.write_suspects, suspects)

    async def _follow_command(self, job: Job, start: str, manifest: Manifest) -> None:
        """Pass on the heartbeats of a command that goes on after the stream. A spool has none."""
        while job.awaits(start):
            beat = LAST_PULSE if manifest.end else await asyncio.to_thread(self._folder.pulse)
            if beat != self._heartbeat or beat == LAST_PULSE:
                self._heartbeat = beat
                job.note_heartbeat(start, runs=beat != LAST_PULSE)
            await asyncio.sleep(_POLL_SECONDS)

    async def _release(self, connection: Connection, manifest: Manifest) -> None:
        """Free what has its verdicts. A spool is only read, so it can be checked again."""
        offset = connection.stream.acknowledged
        if manifest.end is not None or offset <= self._released:
            return
        self._released = offset
        try:
            if connection.stream.done:
                await asyncio.to_thread(self._folder.remove)
            else:
                await asyncio.to_thread(self._folder.release, offset)
        except OSError as error:
            self._say(f"is checked, but cannot be freed: {_describe(error)}")

    def _say(self, text: str) -> None:
        if text != self._said:
            self._said = text
            self._intake.say(printable(f"{self._folder.path} {text}"))


def _describe(error: Exception) -> str:
    if isinstance(error, PermissionError):
        return f"{error.strerror}; run the server as the user who runs the job"
    return getattr(error, "strerror", None) or str(error)
