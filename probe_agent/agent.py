"""`Agent`: the online check around a block of code."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from probe_agent import settings
from probe_agent.cli import autostart, operator_names
from probe_agent.online.findings_log import ServerFeedback
from probe_agent.online.task import OnlineTask
from probe_agent.runtime import identity, lineage, log
from probe_agent.runtime.job_errors import pass_on_if_the_jobs
from probe_agent.runtime.lifecycle import Lifecycle
from probe_agent.runtime.lineage import Role
from probe_proto.errors import UsageError


class Agent:
    """Checks the PyTorch kernels, or the MindSpore APIs, that run inside a `with` block.

        with Agent(server="gpu-host:59208", tls_path="tls", coverage="all") as agent:
            for batch in batches:
                train(batch)
                agent.step()

    The keywords mean what the flags of `probe-agent` do, and override `config`. A bad one raises
    `UsageError` here. After that nothing raises: a problem switches checking off with one message.
    Leaving the block waits for the server to acknowledge what was captured. Child processes that
    run a model are checked too, until the block ends.
    """

    def __init__(
        self,
        server: str | None = None,
        tls_path: str | os.PathLike[str] | None = None,
        *,
        ranks: Iterable[int | str] | str | None = None,
        steps: Iterable[int | str] | str | None = None,
        coverage: str | None = None,
        budget: float | str | None = None,
        unit: str | None = None,
        job_id: str | None = None,
        spool: str | os.PathLike[str] | None = None,
        spool_mib: int | None = None,
        memory_mib: int | None = None,
        fallback: Iterable[str] | str = (),
        kernel: Iterable[str] | str = (),
        nfs_path: str | os.PathLike[str] | None = None,
        config: str | os.PathLike[str] | None = None,
        insecure: bool = False,
        no_watch: bool = False,
    ) -> None:
        self._settings = settings.resolve(
            {
                "server": server,
                "tls_path": tls_path,
                "ranks": ranks,
                "steps": steps,
                "coverage": coverage,
                "budget": budget,
                "unit": unit,
                "kernel": kernel,
                "job_id": job_id,
                "spool": spool,
                "spool_mib": spool_mib,
                "memory_mib": memory_mib,
                "nfs_path": nfs_path,
                "config": config,
                "insecure": insecure,
                "no_watch": no_watch,
            }
        )
        if lineage.role() is Role.NUMBERED:  # The ranks of one `mp.spawn` are one job.
            self._settings = replace(self._settings, launch_id=identity.siblings_id())
        self._fallback = operator_names.parse(fallback, "fallback")
        if self._fallback:
            operator_names.require_known(self._fallback, "fallback")
        self._capture: Lifecycle[OnlineTask] | None = None
        self._feedback = ServerFeedback()
        self._entered = False
        self._undo = ExitStack()

    def __enter__(self) -> Agent:
        self._feedback = ServerFeedback()
        try:
            self._begin()
        except UsageError:
            raise
        except Exception as error:
            self._fail(error)
        self._entered = True
        if self._fallback:
            from probe_agent.pytorch import fallback

            self._undo.enter_context(fallback.replacing(self._fallback))
            self._undo.callback(autostart.fall_back_in_children, ())
            autostart.fall_back_in_children(self._fallback)
        return self

    def _begin(self) -> None:
        has_torch = "torch" in sys.modules or bool(self._fallback)
        if not has_torch and ("mindspore" in sys.modules or not find_spec("torch")):
            self._begin_mindspore()
            return
        from probe_agent.pytorch.online.capture import Capture

        self._capture = Capture.begin(self._settings)
        if "mindspore" in sys.modules:  # The block's calls will show which of the two it uses.
            from probe_agent.mindspore.hooks.lazy_start import LazyStart

            self._undo.callback(LazyStart(self._switch_to_mindspore, launched=False).cancel)

    def _begin_mindspore(self) -> None:
        from probe_agent.mindspore.online import Capture

        self._capture = Capture(self._settings)

    def _switch_to_mindspore(self) -> None:
        """Withdraw PyTorch's capture for MindSpore's. This runs inside a call of the job's."""
        capture, self._capture = self._capture, None
        try:
            if capture is not None:
                capture.close(withdrawn=True)
            self._begin_mindspore()
        except Exception as error:
            pass_on_if_the_jobs(error)
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if self._capture is not None:
            self._capture.fail(error)
        else:
            log.say_failure("this block runs unchecked", error)

    def __exit__(self, *exception: object) -> None:
        error = next((part for part in exception if isinstance(part, BaseException)), None)
        capture, self._capture, self._entered = self._capture, None, False
        self._undo.close()
        if capture is not None:
            capture.task.note_ending(error)
            capture.close()
            self._feedback = capture.task.block_feedback

    @property
    def findings(self) -> list[dict[str, Any]]:
        """The findings of this process and its children, errors first, with summary.json's keys.

        Inside the block they are those heard so far. An empty list may mean that nothing was
        checked, so a test should say: `assert agent.complete and not agent.findings`.
        """
        feedback = self._capture.task.block_feedback if self._capture else self._feedback
        return sorted(feedback.findings.values(), key=lambda f: (f["status"], f["first_step"]))

    @property
    def complete(self) -> bool:
        """Whether the block has run to its end, some calls were checked, and there is no gap."""
        return self._capture is None and self._feedback.complete

    def adjust(self, *, coverage: str | None = None, budget: float | str | None = None) -> None:
        """Change what is checked from now on. A budget alone means coverage `sample`."""
        changes = settings.coverage_changes({"coverage": coverage, "budget": budget}, str)
        if not self._entered:
            raise UsageError("adjust() was called outside the agent's `with` block; move it inside")
        if self._capture is not None:
            self._capture.task.adjust(changes)

    def step(self) -> None:
        """End the step. From the first call on, optimizer updates no longer count steps."""
        if not self._entered:
            raise UsageError("step() was called outside the agent's `with` block; move it inside")
        if self._capture is not None:
            self._capture.step()
