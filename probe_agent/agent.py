"""`Agent`: the online check around a block of code."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from probe_agent import settings
from probe_proto.errors import UsageError

if TYPE_CHECKING:
    from probe_agent.pytorch.capture import Capture


class Agent:
    """Checks the PyTorch kernels that run inside a `with` block.

        with Agent(server="gpu-host:59208", tls_path="tls", coverage="all") as agent:
            for batch in batches:
                train(batch)
                agent.step()

    The keywords mean what the flags of `probe-agent` do, and override `config`. A bad one raises
    `UsageError` here. After that nothing raises: a problem switches checking off with one message.
    Leaving the block waits for the server to acknowledge what was captured.
    """

    def __init__(
        self,
        server: str | None = None,
        tls_path: str | os.PathLike[str] | None = None,
        *,
        ranks: Iterable[int | str] | str | None = None,
        steps: Iterable[int | str] | str | None = None,
        coverage: str | None = None,
        unit: str | None = None,
        job_id: str | None = None,
        spool: str | os.PathLike[str] | None = None,
        spool_mib: int | None = None,
        memory_mib: int | None = None,
        nfs_path: str | os.PathLike[str] | None = None,
        config: str | os.PathLike[str] | None = None,
        insecure: bool = False,
    ) -> None:
        self._settings = settings.resolve(
            {
                "server": server,
                "tls_path": tls_path,
                "ranks": ranks,
                "steps": steps,
                "coverage": coverage,
                "unit": unit,
                "job_id": job_id,
                "spool": spool,
                "spool_mib": spool_mib,
                "memory_mib": memory_mib,
                "nfs_path": nfs_path,
                "config": config,
                "insecure": insecure,
            }
        )
        self._capture: Capture | None = None

    def __enter__(self) -> Agent:
        from probe_agent.pytorch.capture import Capture

        self._capture = Capture.begin(self._settings)
        return self

    def __exit__(self, *exception: object) -> None:
        capture, self._capture = self._capture, None
        if capture is not None:
            capture.close()

    def step(self) -> None:
        """End the step. From the first call on, optimizer updates no longer count steps."""
        if self._capture is None:
            raise UsageError("step() was called outside the agent's `with` block; move it inside")
        self._capture.step()
