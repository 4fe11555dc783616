"""Passes on to be copied only what the server can judge."""

from collections.abc import Mapping, Sequence
from typing import Any

from probe_agent.online.task import OnlineTask
from probe_agent.pytorch.online.kernel_sender import After, Amend, KernelSender
from probe_agent.pytorch.operators import Operator
from probe_proto.call import Site


class JudgeableCalls:
    """The step between a call's being taken and its being copied."""

    def __init__(self, task: OnlineTask, sender: KernelSender) -> None:
        self._task = task
        self._sender = sender

    def has_reference(self, operator: Operator) -> bool | None:
        """Return whether the server has one, or None if it has not said."""
        return None

    def begin(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        site: Site,
        device_type: str,
        amend: Amend | None = None,
    ) -> After:
        """Take a kernel that is about to run."""
        return self._sender.begin(operator, args, kwargs, site, device_type, amend)
