"""What all jobs and streams of one server share."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from probe_server.jobs.committer import Committer
from probe_server.limits import ByteSemaphore, Limits
from probe_server.report.api_filter import ApiFilter
from probe_server.report.store import Store
from probe_server.report.terminal import Terminal
from probe_server.verdict.outcome import Method
from probe_server.workers.pool import ReplayPool


@dataclass
class ServerContext:
    limits: Limits
    method: Method
    api_filter: ApiFilter
    store: Store
    committer: Committer
    pool: ReplayPool
    memory: ByteSemaphore
    terminal: Terminal
    error_data: bool = False
    accepted: tuple[str, ...] = ()  # Operators whose errors the user knows of.
    page_thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    pages: "set[asyncio.Future[str]]" = field(default_factory=set)  # Final ones being written.
    # Since the server started, for its metrics: each verdict, `bytes` and `refusals`.
    totals: Counter[str] = field(default_factory=Counter)
