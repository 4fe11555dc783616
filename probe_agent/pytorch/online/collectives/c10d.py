"""All that the check of collectives uses of the private names of PyTorch and torch_npu."""

import inspect
import sys
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import cache
from types import FrameType
from typing import Any

import torch

from probe_agent.online.gaps import Unreadable
from probe_agent.pytorch import compat
from probe_agent.runtime.folders import AGENT_FOLDER

_C: Any = getattr(torch._C, "_distributed_c10d", None)
KEY = "BackendSelect"  # Each call passes it, on any thread and under no mode.
WAIT_TENSOR = "_c10d_functional.wait_tensor"
# What a job calls on a `Work` to wait for it, or to make its stream wait.
WAITS = ("wait", "synchronize", "block_current_stream")
SOURCE_RANK = "_source_rank"
BROADCAST_COALESCED = "_broadcast_coalesced"  # In `torch.distributed`. It waits in C++.
START_COALESCING, END_COALESCING, GET_BACKEND = (
    "_start_coalescing", "_end_coalescing", "_get_backend",
)  # fmt: skip
# torch_npu calls these methods of its backend directly. Each is given with its operator, and with
# what turns its arguments into those that `transfers` expects.
HCCL_BACKEND = "ProcessGroupHCCL"
HCCL_METHODS: dict[str, tuple[str, Callable[[Sequence[Any]], Sequence[Any]]]] = {
    "allgather": ("c10d.allgather_", tuple),
    "gather": ("c10d.gather_", lambda a: (a[0], a[1], None, a[2].rootRank)),
    "batch_isend_irecv": ("npu_custom_dist.wrap_batch_isend_irecv_inner", tuple),
    "all_gather_into_tensor_uneven": ("npu_custom_dist.wrap_allgather_base_uneven_inner", tuple),
    "reduce_scatter_tensor_uneven": (
        "npu_custom_dist.wrap_reduce_scatter_base_uneven_inner", tuple,
    ),
    "alltoallvc": ("npu_custom_dist.wrap_alltoallvc_inner", tuple),
}  # fmt: skip
# The `__module__` of the code between a caller and our kernel.
_ON_THE_WAY = ("torch._ops", "torch._dynamo.", "torch._compile")
_BETWEEN_FUNCTIONS = ("torch.distributed.", "torch.overrides", "probe_agent.")
_DDP = ("torch.nn.parallel.distributed", "torch.distributed.utils")


class Caller(Enum):
    """Who launched a collective, and so how it will be waited for."""

    PYTHON = auto()  # By a method of the `Work`, or by `wait_tensor`.
    REDUCER = auto()  # DDP's, in C++, before backward returns.
    DDP = auto()  # In C++, before the second launch after it, and before the function returns.
    UNKNOWN = auto()  # Perhaps in C++.


def is_supported() -> bool:
    """Whether this torch has what it takes, as it does from 2.6 on."""
    return (
        hasattr(getattr(_C, "Work", None), "unbox")
        and "with_keyset" in inspect.signature(torch.library.Library.impl).parameters
    )


def work_class() -> Any:
    return _C.Work


def group_class() -> Any:
    return _C.ProcessGroup


def overload_of(name: str) -> Any:
    """Return an operator such as `c10d.send`, or None if this torch lacks it."""
    namespace, _, rest = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), rest, None), "default", None)


def redispatcher(overload: Any) -> Callable[..., Any]:
    """Return what takes the keys and the arguments of our kernel, and runs the next one."""
    below, run = compat.keys_after(compat.DispatchKey.BackendSelect), overload.redispatch
    return lambda keys, *args, **kwargs: run(keys & below, *args, **kwargs)


def position_of(overload: Any, name: str) -> int:
    """Return the position of an argument, or -1."""
    names = [argument.name for argument in overload._schema.arguments]
    return names.index(name) if name in names else -1


def groups() -> list[Any]:
    return list(_world().pg_group_ranks)


def ranks_of(group: Any) -> list[int] | None:
    """Return its members' ranks in the job, unless it was made beside `torch.distributed`."""
    known = _world().pg_group_ranks.get(group)
    return known and sorted(known, key=known.get)


def communicator_of(group: Any, device: torch.device) -> str:
    """Return the name of an HCCL group's communicator, or "" if it has not been connected."""
    return str(group._get_backend(device).get_hccl_comm_name(device.index, init_comm=False))


def count_so_far(group: Any) -> int | None:
    """Return the backend's count of collectives, or None if it is sure not to have been used."""
    try:
        count = int(group._get_sequence_number_for_group())
    except RuntimeError:
        return 1  # It keeps none.
    counts_messages = torch.distributed.get_backend(group) == "gloo"
    return None if counts_messages and not count else count


def work_in(result: Any) -> Any:
    """Return the `Work` in an operator's result, or None if the backend gave none."""
    work = result[-1] if isinstance(result, tuple) else result
    return _C.Work.unbox(work) if isinstance(work, torch.ScriptObject) else work


def reduction_of(argument: Any) -> tuple[str, float]:
    """Return the name of a `ReduceOp`, and its factor. Raises Unreadable."""
    is_boxed = isinstance(argument, torch.ScriptObject)
    if is_boxed and not argument._has_method("op"):
        raise Unreadable("this release of torch does not tell which reduction it is")
    name = _reduction_names().get(int(argument.op() if is_boxed else argument.op), "unknown")
    if name != "premul_sum":
        return name, 1.0
    if is_boxed:  # That hides the factor, which the caller has among its options.
        values = frame.f_locals.values() if (frame := _callers_frame()) else ()
        options = [value for value in values if type(value).__name__.endswith("Options")]
        argument = getattr(options[0], "reduceOp", None) if len(options) == 1 else None
    if not isinstance(factor := getattr(argument, "factor", None), float):
        raise Unreadable("the factor of its reduction cannot be read")
    return name, factor


def caller(is_all_reduce: bool) -> Caller:
    frame = _callers_frame()
    module = frame.f_globals.get("__name__", "") if frame else ""
    if module.endswith("distributed.distributed_c10d"):
        return Caller.PYTHON
    if module in _DDP:  # Under `join` it launches all its sums first, and waits for their futures.
        return Caller.UNKNOWN if is_all_reduce else Caller.DDP
    is_engine = frame is None or module in ("torch.autograd", "torch.autograd.graph")
    if is_engine and compat.current_graph_task() != -1:
        node = compat.current_node()
        if node is None or node.name().endswith("AccumulateGrad"):
            return Caller.REDUCER
    return Caller.UNKNOWN


def in_recv() -> bool:
    """Whether `torch.distributed.recv` launches, which will wait and then ask for the sender."""
    frame = _callers_frame()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_BETWEEN_FUNCTIONS):
        if frame.f_code.co_name == "recv":
            return True
        frame = frame.f_back
    return False


def is_completed(work: Any) -> bool:
    return bool(_unpatched(work, "is_completed"))


def future_is_done(work: Any) -> bool:
    try:
        return bool(_unpatched(work, "get_future").done())
    except RuntimeError:  # Its backend has no futures.
        return False


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Return how often operators have written each tensor, or any view of its base."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def _unpatched(work: Any, name: str) -> Any:
    """Call a method past our patch, which would take it for the job's call."""
    method = getattr(type(work), name)
    return getattr(method, "__wrapped__", method)(work)


def _callers_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (
        frame.f_code.co_filename.startswith(AGENT_FOLDER)
        or frame.f_globals.get("__name__", "").startswith(_ON_THE_WAY)
    ):
        frame = frame.f_back
    return frame


def _world() -> Any:
    return torch.distributed.distributed_c10d._world


@cache
def _reduction_names() -> dict[int, str]:
    members = _C.ReduceOp.RedOpType.__members__
    return {int(value): name.lower() for name, value in members.items()}
