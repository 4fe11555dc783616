"""The second intake: follows the streams in a shared folder, or in a carried spool."""

import asyncio
import contextlib
import math
import time
from pathlib import Path

from probe_proto.errors import UsageError, WireError
from probe_proto.messages import message
from probe_proto.spool import LAST_PULSE, MANIFEST, PULSE_SECONDS, Manifest, StreamFolder
from probe_server.jobs.connection import Connection
from probe_server.jobs.context import ServerContext
from probe_server.jobs.job import Job
from probe_server.jobs.manager import Busy, JobManager, Refusal
from probe_server.report.tables import printable

_POLL_SECONDS = 0.25
_SCAN_SECONDS = 0.5
# A stream that is this quiet is let go until it stirs, so it holds no memory.
_QUIET_SECONDS = 5 * PULSE_SECONDS
_NO_MANIFEST = (
    f"{MANIFEST} is missing; copy the spool again. If the original has none either, its sidecar "
    "was killed before writing one, and the job must be run again"
)


def find_streams(root: Path) -> list[Path]:
    """`root` may be a stream's own folder, hold such folders, or hold whole spools."""
    spools = [root, *(path for path in root.glob("probe-spool-*") if not path.is_symlink())]
    folders = [path for spool in spools for path in spool.glob("rank*") if not path.is_symlink()]
    return [folder for folder in (root, *folders) if _may_be_stream(folder)]


def _may_be_stream(folder: Path) -> bool:
    try:
        (folder / MANIFEST).lstat()
    except OSError as error:
        if isinstance(error, PermissionError):  # Reading it will then say so.
            return True
        with contextlib.suppress(OSError):
            return StreamFolder(folder).lacks_manifest()
        return False
    return True


class FolderIntake:
    """All reading is in threads, since a network file system can hang."""

    def __init__(
        self, root: Path, desk: JobManager, facilities: ServerContext, one_job: bool
    ) -> None:
        self._root = root
        self._one_job = one_job
        self._desk = desk
        self._facilities = facilities
        self._followers: dict[Path, asyncio.Task[None]] = {}
        self._empty_since = time.monotonic()
        self._hopeless: set[Path] = set()

    async def run(self) -> None:
        try:
            while True:
                with contextlib.suppress(OSError):
                    paths = set(await asyncio.to_thread(find_streams, self._root))
                    for path, task in list(self._followers.items()):
                        if task.done() and (error := task.exception()):
                            self._facilities.committer.fail(error)
                        if task.done() and path not in paths:
                            del self._followers[path]
                    for path in sorted(paths - self._followers.keys()):
                        follower = _Follower(path, self._desk, self._facilities, self._hopeless)
                        self._followers[path] = asyncio.ensure_future(follower.run())
                    self._mind_the_wait(paths)
                await asyncio.sleep(_SCAN_SECONDS)
        finally:
            for task in self._followers.values():
                task.cancel()

    def _mind_the_wait(self, paths: set[Path]) -> None:
        """Say so if nothing has come, and stop if nothing that is there can ever be checked."""
        if paths:
            self._empty_since = math.inf
        elif time.monotonic() - self._empty_since > _QUIET_SECONDS:
            self._empty_since = math.inf
            self._facilities.screen.say(
                printable(f"{self._root} holds no calls so far, and the server waits for some")
            )
        if self._one_job and paths and paths <= self._hopeless and self._desk.idle:
            self._facilities.committer.fail(
                UsageError(printable(f"nothing in {self._root} can be checked: {_NO_MANIFEST}"))
            )


class _Follower:
    def __init__(
        self, path: Path, desk: JobManager, facilities: ServerContext, hopeless: set[Path]
    ) -> None:
        self._hopeless = hopeless  # The spools that have long been without a manifest.
        self._folder = StreamFolder(path)
        self._desk = desk
        self._facilities = facilities
        self._said = ""
        self._released = 0
        self._stirred = time.monotonic()
        self._signs: int | None = None
        self._pulse = b""
        self._failed = False

    async def run(self) -> None:
        """Return when the stream is checked or refused. Until then, whatever is wrong may mend."""
        while True:
            try:
                if await asyncio.to_thread(self._folder.lacks_manifest):
                    await self._wait_for_manifest()
                if await self._has_stirred() and await self._follow():
                    return
            except Busy as reason:
                self._signs, self._stirred = None, time.monotonic()
                self._say(f"waits, because {reason}")
            except Refusal as reason:
                self._say(f"is refused by this server: {reason}")
                return
            except (OSError, WireError) as error:
                if not await asyncio.to_thread(self._folder.path.exists):
                    return
                self._failed = True
                if isinstance(error, OSError) and not self._given_up:
                    self._signs = None  # NFS has passing errors, so try again unprompted.
                self._say(f"cannot be read: {_describe(error)}")
            await asyncio.sleep(_QUIET_SECONDS if self._given_up else _SCAN_SECONDS)

    async def _wait_for_manifest(self) -> None:
        """A copy may be under way, and the manifest's name comes last."""
        self._say(f"cannot be read: {_NO_MANIFEST}")
        self._failed = True
        while await asyncio.to_thread(self._folder.lacks_manifest):
            await self._has_stirred()
            (self._hopeless.add if self._given_up else self._hopeless.discard)(self._folder.path)
            await asyncio.sleep(_SCAN_SECONDS)
        self._hopeless.discard(self._folder.path)

    @property
    def _given_up(self) -> bool:
        return time.monotonic() - self._stirred > self._facilities.limits.rank_seconds

    async def _has_stirred(self) -> bool:
        before, self._signs = (
            self._signs,
            await asyncio.to_thread(self._folder.fingerprint, self._failed),
        )
        if self._failed and before not in (None, self._signs):  # A copy may be under way.
            self._stirred = time.monotonic()
        return before != self._signs

    async def _follow(self) -> bool:
        """Read for as long as the stream grows. Return whether it is all checked."""
        manifest = await asyncio.to_thread(self._folder.manifest)
        hello = message("Hello")(**manifest.hello)
        if manifest.end is None:  # Another server may have freed the beginning.
            hello.offset = max(hello.offset, await asyncio.to_thread(self._folder.checked))
        feed = self._desk.admit(hello)
        inflow, self._folder = feed.inflow, StreamFolder(self._folder.path)
        try:
            await self._read(feed, manifest)
            while feed.current and not inflow.idle:
                await inflow.change()
            await self._follow_command(inflow.job, inflow.start, manifest)
            await self._release(feed, manifest)
        except (OSError, WireError) as error:
            inflow.cause = f"{self._folder.path.name} cannot be read ({_describe(error)})"
            raise
        finally:
            inflow.last_tally, inflow.confirmed = manifest.tally, True
            feed.close(since=self._stirred)
        if manifest.end is not None and feed.offset >= manifest.end and not inflow.done:
            inflow.disconnected_at = -math.inf  # The spool says that nothing follows.
        return inflow.done

    async def _read(self, feed: Connection, manifest: Manifest) -> None:
        inflow = feed.inflow
        while feed.current and not inflow.account.ended:
            if manifest.end is not None and feed.offset >= manifest.end:
                inflow.cause = "its spool had no room for the last calls"
                if manifest.unfinished:
                    inflow.cause = "its sidecar was killed before the last calls were in the spool"
                return
            if data := await asyncio.to_thread(self._folder.read, offset := feed.offset):
                await feed.take(offset, data[: manifest.end and manifest.end - offset])
                self._stirred = time.monotonic()
            elif manifest.end is not None:
                raise WireError(f"the bytes from {offset} on are missing; copy the spool again")
            else:
                if self._pulse != (pulse := await asyncio.to_thread(self._folder.pulse)):
                    self._pulse, self._stirred = pulse, time.monotonic()
                if time.monotonic() - self._stirred > _QUIET_SECONDS:
                    inflow.cause = "it stopped writing to the shared folder"
                    return
                await asyncio.sleep(_POLL_SECONDS)
            if not inflow.account.ended:
                await self._release(feed, manifest)

    async def _follow_command(self, job: Job, start: str, manifest: Manifest) -> None:
        """Pass on the pulses of a command that goes on after the stream. A spool has none."""
        while job.awaits(start):
            pulse = LAST_PULSE if manifest.end else await asyncio.to_thread(self._folder.pulse)
            if pulse != self._pulse or pulse == LAST_PULSE:
                self._pulse = pulse
                job.note_pulse(start, runs=pulse != LAST_PULSE)
            await asyncio.sleep(_POLL_SECONDS)

    async def _release(self, feed: Connection, manifest: Manifest) -> None:
        """Free what has its verdicts. A spool is only read, so it can be checked again."""
        offset = feed.inflow.acknowledged
        if manifest.end is not None or offset <= self._released:
            return
        self._released = offset
        try:
            if feed.inflow.done:
                await asyncio.to_thread(self._folder.remove)
            else:
                await asyncio.to_thread(self._folder.release, offset)
        except OSError as error:
            self._say(f"is checked, but cannot be freed: {_describe(error)}")

    def _say(self, text: str) -> None:
        if text != self._said:
            self._said = text
            self._facilities.screen.say(printable(f"{self._folder.path} {text}"))


def _describe(error: Exception) -> str:
    if isinstance(error, PermissionError):
        return f"{error.strerror}; run the server as the user who runs the job"
    return getattr(error, "strerror", None) or str(error)
