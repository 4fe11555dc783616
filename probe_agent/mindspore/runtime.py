"""MindSpore's state, and the inner modules that its releases keep in different places."""

import importlib
import os
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import mindspore
from mindspore.communication import management

from probe_agent.runtime import identity, job_errors


def _module(name: str, older_name: str) -> Any:
    return sys.modules.get(f"mindspore.{name}") or importlib.import_module(
        f"mindspore.{older_name}"
    )


graphs = _module("graph.api", "common.api")
bytecode = _module("graph._utils.pijit_context", "common._pijit_context")
executor = graphs._pynative_executor
# It returns something while `jit(capture_mode="trace")` records, when tensors may have no values.
tracer = graphs.jit_context


def wait() -> None:
    """Wait for the job's operators. One that fails does so here, and the error is the job's."""
    job_errors.wait(_waiting())


def wait_for_our_own() -> None:
    """Wait for an operator that the agent ran. After `wait`, no other can fail here."""
    _waiting()()


@cache
def _waiting() -> Callable[[], object]:
    """Return the function that waits for this stream.

    Other streams are left alone: a collective on one may wait for what the job does next.
    """
    if device_target() == "CPU":
        return lambda: executor.sync()
    return lambda: mindspore.runtime.current_stream().synchronize()


def records_gradients() -> bool:
    return bool(executor.requires_grad())


def has_amp_strategy() -> bool:
    return mindspore._c_expression.amp.get_curr_amp_strategy() is not None


def amp_dtype() -> str:
    return str(mindspore._c_expression.amp.get_curr_amp_strategy().get_amp_dtype()).lower()


def forget_graph() -> None:
    """Clear the graph of a gradient function that raised, or the next would build on it."""
    executor.clear_res()
    executor.set_grad_flag(False)


def find_rank() -> identity.Rank:
    if management.GlobalComm.INITED and not is_scheduler():
        number, size = management.get_rank(), management.get_group_size()
        return identity.Rank(number, certain=True, world_size=size, in_group=True)
    return identity.rank_without_group()


def is_scheduler() -> bool:
    """Whether this is the process in which `msrun` runs the script only to introduce the ranks."""
    return os.environ.get("MS_ROLE") == "MS_SCHED"


def device_target() -> str:
    return str(mindspore.get_context("device_target"))


def in_graph_mode() -> bool:
    return bool(mindspore.get_context("mode") == mindspore.GRAPH_MODE)


def runs_whole_graphs() -> bool:
    """Whether graphs go to the device as a whole, and not kernel by kernel."""
    level = mindspore.context.get_jit_config().get("jit_level") or mindspore.get_context(
        "jit_level"
    )
    if not level and device_target() == "Ascend":
        chip = mindspore._c_expression.MSContext.get_instance().get_ascend_soc_version()
        level = "O2" if chip == "ascend910" else "O0"
    return in_graph_mode() and level == "O2"
