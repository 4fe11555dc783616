"""The mode that makes a step of each kernel that a graph calls on fake tensors."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from probe_agent.online.gaps import Unreadable
from probe_agent.pytorch import compat
from probe_agent.pytorch.hooks.modes import unwraps
from probe_agent.pytorch.online.compiled import compiler, masks, opaque_calls
from probe_agent.pytorch.online.compiled.opaque_calls import OpaqueCall
from probe_agent.pytorch.online.compiled.places import Spot
from probe_agent.pytorch.online.compiled.tables import Lookup
from probe_agent.pytorch.online.compiled.traced_graph import Role, Slot, Step
from probe_agent.pytorch.online.excerpt_rules import INDEXING
from probe_agent.pytorch.operators import Operator, describe
from probe_proto.call import leaves
from probe_proto.graph import INPUT, ITEM, MASK
from probe_proto.torch_graph import to_argument
from probe_proto.torch_values import dtype_name, stored_bytes, tensors_in

_CLONE, _COPY = "aten.clone.default", "aten.copy_.default"
_PRODUCT = re.compile(r"aten\.(b?mm|mv|dot|matmul\w*|convolution\w*)\.")
_NARROW = ("float16", "bfloat16")


class Recorder(compat.TorchDispatchMode):
    """It gives an opaque call no step: its operands become outputs, and its results inputs."""

    def __init__(self, has_reference: Callable[[str], bool]) -> None:
        compat.TorchDispatchMode.__init__(self)
        self.steps: list[Step] = []
        self.schemas: dict[str, str] = {}
        self.constants: list[torch.Tensor] = []
        self.written: set[int] = set()  # The arguments' storages, but for what opaque calls write.
        self.calls: list[OpaqueCall] = []
        self.operands: dict[Slot, Step] = {}
        self.masks: list[tuple[int, ...]] = []  # Their shapes.
        self.lookups: list[Lookup] = []
        self.narrowed: Step | None = None  # A product in 16 bits, in the backward of one in 32.
        self._has_reference = has_reference
        self._arguments = 0
        self._storages: dict[int, int] = {}  # Of each argument, and of the first that it overlaps.
        self._steps: dict[int, tuple[Step, torch.Tensor]] = {}  # The tensor keeps its id in use.
        self._items: dict[int, float] = {}
        self._computed: set[int] = set()
        # For each storage that holds values, a bit for each opaque call that they depend on.
        self._after: dict[int, int] = {}
        self._spots: list[Spot] = []
        self._first_nodes: list[int] = []  # Autograd's, for each of the spots.

    def add_argument(
        self, tensor: torch.Tensor, overlaps: torch.Tensor, item: float | None = None
    ) -> Step:
        """`item` is its value, if the graph takes it as a number."""
        self._storages[compiler.storage_of(tensor)] = compiler.storage_of(overlaps)
        if item is not None:
            self._items[id(tensor)] = item
        self._arguments += 1
        return self._add_input(Slot(Role.ARGUMENT, self._arguments - 1), tensor)

    def add_incoming(self, number: int, like: torch.Tensor) -> torch.Tensor:
        """Return one more input, whose strides in the call may be any."""
        tensor = torch.empty(like.shape, dtype=like.dtype, device=like.device)
        self._add_input(Slot(Role.INCOMING, number), tensor)
        return tensor.clone(memory_format=torch.contiguous_format)

    def enter(self, spot: Spot) -> None:
        self._spots.append(spot)
        self._first_nodes.append(compat.next_node_number())

    def step_of(self, tensor: torch.Tensor) -> Step:
        if id(tensor) not in self._steps:
            if compiler.is_fake(tensor):
                raise Unreadable("it makes a tensor outside the dispatcher")
            self.constants.append(tensor)
            self.add_argument(tensor, tensor)
        return self._steps[id(tensor)][0]

    def writes_arguments(self, first_step: int) -> bool:
        storages = set(self._storages.values())
        steps = (step for step in self.steps[first_step:] if step.slot is None)
        return any(step.writes & storages for step in steps)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operator = kwargs or {}, describe(func)
        if any(map(unwraps, types)):
            if operator.random:  # It would move the job's generator.
                raise Unreadable("it draws random numbers for a DTensor")
            return NotImplemented
        if operator.name == "aten._local_scalar_dense.default" and id(args[0]) in self._items:
            return self._items[id(args[0])]
        if (formula := masks.FORMULAS.get(operator.name)) is not None:
            with self:
                return formula(*args, **kwargs)
        operands = tensors_in(args, *kwargs.values())
        cause = opaque_calls.cause_of(func, args, kwargs, self._has_reference)
        if cause or func.namespace != "aten":
            compiler.forget_constants(operands)
        result = func(*args, **kwargs)
        made, written = tensors_in(result), operator.written_tensors(args, kwargs)
        if not (made or written):
            return result
        after = self._calls_before(operands)
        if operator.name == masks.DRAW:
            self._add_draw(*args[:2])
        elif operator.name == opaque_calls.WAIT:
            self._add(_CLONE, args, {}, result)
        elif cause:
            after = self._add_opaque(operator, cause, args, kwargs, result, after)
        else:
            self._add_kernel(operator, args, kwargs, result, written)
        if after is not None or (operator.computes and not operands) or written:
            for storage in map(self._storage, [*made, *written]):
                self._after[storage] = self._after.get(storage, 0) | (after or 0)
        return result

    def _calls_before(self, operands: Sequence[torch.Tensor]) -> int | None:
        """Return the opaque calls that they depend on, or None if they have only been allocated."""
        found = None
        for tensor in operands:
            self.step_of(tensor)
            if (after := self._after.get(self._storage(tensor))) is not None:
                found = (found or 0) | after
        return found

    def _add_kernel(
        self, operator: Operator, args: Any, kwargs: Any, result: Any, written: list[torch.Tensor]
    ) -> None:
        if not operator.name.startswith("aten."):
            self.schemas[operator.name] = operator.schema
        # A constant is copied, so that the graph may change it.
        name = _CLONE if "lift_fresh" in operator.name else operator.name
        step = self._add(name, args, kwargs, result)
        step.computes = operator.computes and not written
        self._note_writes(step, written)
        if operator.computes:
            self._computed.update(map(self._storage, [*tensors_in(result), *written]))
        if name in INDEXING:
            self.lookups.append(Lookup(step, operator, args, kwargs))
        if _PRODUCT.match(name) and step.dtypes[0] in _NARROW and compiler.derives_float32():
            self.narrowed = self.narrowed or step

    def _note_writes(self, step: Step, written: Sequence[torch.Tensor]) -> None:
        step.writes = set(map(self._storage, written))
        self.written |= step.writes & set(self._storages.values())

    def _add_draw(self, target: torch.Tensor, chance: float = 0.5) -> None:
        mask = torch.empty(target.shape, dtype=torch.bool, device=target.device)
        self._add("aten.zeros.default", [list(mask.shape)], {"dtype": torch.bool}, mask)
        drawn = self._add(MASK, [mask, chance], {}, torch.empty_like(mask))
        drawn.slot = Slot(Role.MASK, len(self.masks))
        self.masks.append(tuple(mask.shape))
        self._note_writes(self._add(_COPY, [target, drawn], {}, target), [target])
        self._computed.add(self._storage(target))

    def _add_opaque(
        self, operator: Operator, cause: str, args: Any, kwargs: Any, result: Any, after: int | None
    ) -> int:
        number, operands = len(self.calls), tensors_in(args, *kwargs.values())
        for at, tensor in enumerate(operands):
            storage = self._storage(tensor)
            if (
                storage in self._computed
                and storage in self._after
                and storage not in self._storages
            ):
                copy = self._add(_CLONE, [tensor], {}, torch.empty_like(tensor))
                self.operands[Slot(Role.OPERAND, number, at)] = copy
        results = opaque_calls.results_of(operator, args, kwargs, result)
        for at, tensor in enumerate(results):
            given = self._add_input(Slot(Role.RESULT, number, at), torch.empty_like(tensor))
            if any(tensor is operand for operand in operands):
                self._add(_COPY, [tensor, given], {}, tensor).writes = {self._storage(tensor)}
            else:  # So that the graph may change it.
                self._add(_CLONE, [given], {}, tensor)
        # DTensor tries each operator on tensors that hold nothing, to learn its shapes.
        is_trial = after is None and not operator.written_tensors(args, kwargs)
        key = None if is_trial and operands else opaque_calls.key_of(operator, args, kwargs)
        forms = [(tensor.dtype, tuple(tensor.shape)) for tensor in results]
        self.calls.append(OpaqueCall(operator, cause, key, forms, after or 0))
        return (after or 0) | 1 << number

    def _add_input(self, slot: Slot, tensor: torch.Tensor) -> Step:
        step = self._add(INPUT, (), {}, tensor)
        step.slot, step.writes, step.size = slot, {self._storage(tensor)}, stored_bytes(tensor)
        self._after.setdefault(self._storage(tensor), 0)
        return step

    def _add(self, operator: str, args: Any, kwargs: Mapping[str, Any], result: Any) -> Step:
        convert = partial(to_argument, find=self._find)
        given, keywords = list(map(convert, args)), {k: convert(v) for k, v in kwargs.items()}
        dtypes = tuple(dtype_name(v.dtype) if torch.is_tensor(v) else "" for v in leaves(result))
        step = Step(operator, given, keywords, dtypes, self._spot())
        step.size = sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(result))
        self.steps.append(step)
        if isinstance(result, torch.Tensor):
            step.storage, self._steps[id(result)] = self._storage(result), (step, result)
        elif isinstance(result, list | tuple):
            for at, item in enumerate(result):
                if item is not None:
                    self._add(ITEM, (step, at), {}, item)
        return step

    def _find(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self.step_of(value)
        return value if isinstance(value, Step) else None

    def _storage(self, tensor: torch.Tensor) -> int:
        storage = compiler.storage_of(tensor)
        return self._storages.get(storage, storage)

    def _spot(self) -> Spot:
        at = len(self._spots)
        if (node := compat.current_node()) is not None:
            at = bisect_right(self._first_nodes, node._sequence_nr())
        return self._spots[at - 1] if at else Spot()
