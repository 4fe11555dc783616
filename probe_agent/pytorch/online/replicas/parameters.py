"""Finds a job's parameters, and the process groups over which its frameworks replicate them.

It reads the private attributes of DDP, DTensor, DeepSpeed and Megatron, and imports none of them.
"""

from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import nn

from probe_agent.pytorch import compat


class Promise(Enum):
    """What says that a parameter is the same on all ranks of a group."""

    PLACEMENT = auto()  # A DTensor's.
    DDP = auto()  # Which holds only while each update follows an all-reduce.
    ENGINE = auto()  # DeepSpeed's or Megatron's. It holds only until a step's first update.
    WAIVED = auto()  # One of those, for a parameter that may differ all the same.
    NONE = auto()


class Found(NamedTuple):
    """A parameter that trains. With `Promise.NONE` it has no group."""

    name: str
    parameter: torch.Tensor
    promise: Promise
    groups: list[str]


# What a wrapper says of the parameters in it: the groups by their ids. The others are left out.
_Wrapping = tuple[Promise, Mapping[int, Any]]


def find(models: Iterable[nn.Module]) -> Iterator[Found]:
    """Yield each parameter once, in the models' order, unless a wrapper leaves it to each rank."""
    seen: set[int] = set()
    for model in models:
        yield from _within(model, "", None, seen)


def without_model(parameters: Iterable[torch.Tensor]) -> Iterator[Found]:
    for number, parameter in enumerate(parameters):
        yield from _described(f"the optimizer's parameter {number}", parameter, None)


def _within(
    module: nn.Module, path: str, wrapping: _Wrapping | None, seen: set[int]
) -> Iterator[Found]:
    wrapping = _wrapping(module) or wrapping
    # `max_norm` rescales the rows that each rank looks up. A sparse table can dwarf a step's work.
    is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
    is_waived = is_table and (module.max_norm is not None or module.sparse)
    for name, parameter in module._parameters.items():
        if parameter is not None and id(parameter) not in seen:
            seen.add(id(parameter))
            for found in _described(path + name, parameter, wrapping):
                yield found._replace(promise=Promise.WAIVED) if is_waived else found
    for name, child in module._modules.items():
        if child is not None and id(child) not in seen:
            seen.add(id(child))
            is_wrapped = name in ("module", "_orig_mod") and len(module._modules) == 1
            yield from _within(child, path if is_wrapped else f"{path}{name}.", wrapping, seen)


def _described(name: str, parameter: Any, wrapping: _Wrapping | None) -> Iterator[Found]:
    if not parameter.requires_grad or nn.parameter.is_lazy(parameter):
        return
    local = compat.local_tensor(parameter)
    if compat.has_python_dispatch(local) or local.layout is not torch.strided or local.is_meta:
        return
    if local is not parameter:
        mesh, placements = parameter.device_mesh, enumerate(parameter.placements)
        axes = [axis for axis, placement in placements if placement.is_replicate()]
        if axes and mesh.get_coordinate() is not None:
            yield Found(name, parameter, Promise.PLACEMENT, _names(map(mesh.get_group, axes)))
    elif wrapping is None:
        yield Found(name, parameter, Promise.NONE, [])
    elif (group := wrapping[1].get(id(parameter))) is not None:
        yield Found(name, parameter, wrapping[0], _names([group]))


def _names(groups: Iterable[Any]) -> list[str]:
    return [getattr(group, "group_name", "") for group in groups]


def _wrapping(module: Any) -> _Wrapping | None:
    if isinstance(module, nn.parallel.DistributedDataParallel):
        # Under `join`, a rank that has run out of data stops updating.
        promise = Promise.WAIVED if module._join_config.enable else Promise.DDP
        return promise, dict.fromkeys(map(id, module._module_parameters), module.process_group)
    if "seq_data_parallel_group" in vars(module) and _is_from(module, "deepspeed"):
        return Promise.ENGINE, _deepspeed_groups(module)
    if "expert_parallel_buffers" in vars(module) and _is_from(module, "megatron"):
        buffers = [*module.buffers, *module.expert_parallel_buffers]
        groups = {id(p): each.data_parallel_group for each in buffers for p in each.param_index_map}
        return Promise.ENGINE, groups
    return None


def _is_from(module: nn.Module, package: str) -> bool:
    return any(base.__module__.partition(".")[0] == package for base in type(module).__mro__)


def _deepspeed_groups(engine: Any) -> dict[int, Any]:
    """Stage 3 shards the parameters. The 1-bit optimizers and ZenFlow take steps of their own."""
    optimizer = engine.optimizer_name() or ""
    steps_apart = optimizer.startswith(("onebit", "zeroone")) or getattr(engine, "zenflow", False)
    if engine.zero_optimization_stage() > 2 or steps_apart:
        return {}
    of_experts = engine.expert_data_parallel_group or {}
    return {
        id(parameter): engine.seq_data_parallel_group
        if getattr(parameter, "allreduce", True)
        else of_experts.get(getattr(parameter, "group_name", None))
        for parameter in engine.module.parameters()
    }
