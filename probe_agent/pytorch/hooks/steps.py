"""Counts the steps of a job that does not say where they end.

A step ends with its optimizer updates, and the next begins at the next forward pass. No hook runs
in between, other than one after each update and one before the first module call that follows.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from probe_agent.pytorch import compat
from probe_agent.pytorch.hooks.module_hooks import ModuleHook, UpdateHook
from probe_agent.runtime.patches import Function, Patch
from probe_proto.torch_values import tensors_in

_INSPECTIONS = frozenset({
    "__get__", "__set__", "__repr__", "__format__", "__len__", "detach", "dim", "item", "numel",
    "size", "tolist", "is_complex", "is_floating_point", "data_ptr",
})  # fmt: skip


class StepWatcher:
    """The hooks that see optimizer updates and forward passes, on any thread.

    They call `on_event(True)` when a step begins, and `on_event(False)` at other signs of training.
    `usable` tells whether the calling code is the training loop itself.
    """

    def __init__(
        self,
        on_event: Callable[[bool], None],
        usable: Callable[[], bool],
        contain: Callable[[Callable[[], None]], None],
    ) -> None:
        self._contain = contain
        self._on_event = on_event
        self._usable = usable
        self._updated = self._has_modules = self._removed = False
        self._nodes_at_update = self._imported = 0
        self._updater = threading.get_ident()
        self._scalers: dict[type, Patch] = {}
        self._forward_hook: ModuleHook | None = None
        self._update_hook = UpdateHook(self._after_update)
        self._watch_for_forward()
        self._watch_scalers()

    @property
    def awaits_graph(self) -> bool:
        """Whether, with no module hook, only a growing autograd graph can show the next step."""
        return self._updated and not self._has_modules

    @property
    def has_updated(self) -> bool:
        """Whether an update has ended the step, and the next has not been seen to begin."""
        return self._updated

    def before_api(self, function: Any, args: Any) -> None:
        """With no module hook, begin the next step at the first sign of a forward pass."""
        if (
            self.awaits_graph
            and self._usable()
            and (self._graph_grew() or _on_weight(function, args))
        ):
            self._begin()

    def _graph_grew(self) -> bool:
        is_updater = threading.get_ident() == self._updater  # Each thread numbers its own nodes.
        return is_updater and compat.next_node_number() != self._nodes_at_update

    def _begin(self) -> None:
        began, self._updated = self._updated, False
        self._on_event(began)

    def remove(self) -> None:
        self._removed = True
        self._update_hook.remove()
        self._remove_forward_hook()
        for patch in list(self._scalers.values()):
            patch.undo()

    def _watch_for_forward(self) -> None:
        if compat.compiled_functions():  # The modules that it has traced call no hook.
            self._has_modules = False
            self._remove_forward_hook()
        elif self._forward_hook is None:
            self._forward_hook = ModuleHook(self._before_forward)

    def _remove_forward_hook(self) -> None:
        hook, self._forward_hook = self._forward_hook, None
        if hook is not None:
            hook.remove()

    def _before_forward(self, module: torch.nn.Module, args: object) -> None:
        if not compat.in_compiled_function():
            self._contain(lambda: self._note_forward(module))

    def _after_update(self, *ignored: object) -> None:
        if not compat.is_compiling() and not self._removed:
            self._contain(self._note_update)

    def _note_forward(self, module: torch.nn.Module) -> None:
        if not self._usable() or self._forward_hook is None:
            return
        if threading.get_ident() != self._updater:  # It may only load batches, or evaluate.
            if self._updated and not torch.is_grad_enabled():
                return
            with compat.DisableTorchFunction():
                weights = torch.nn.Module.parameters(module)
                if not any(weight.requires_grad or not self._updated for weight in weights):
                    return
        self._remove_forward_hook()
        self._has_modules = True
        if not self._updated or len(sys.modules) != self._imported:  # It may have new ones.
            self._watch_scalers()
        self._begin()

    def _note_update(self) -> None:
        if self.awaits_graph and self._graph_grew() and self._usable():
            self._begin()  # Late, because that step ran with no hook.
        if self._removed:  # That was the end of the last chosen step.
            return
        self._updated, self._nodes_at_update = True, compat.next_node_number()
        self._updater = threading.get_ident()
        self._watch_for_forward()
        if self._usable():
            self._on_event(False)

    def _watch_scalers(self) -> None:
        """Wrap the gradient scalers, since an update that they skip never reaches a hook."""
        self._imported = len(sys.modules)
        for scaler in compat.gradient_scalers():
            if "step" in vars(scaler) and scaler not in self._scalers:
                self._scalers[scaler] = Patch(scaler, "step", self._reporting)
                self._scalers[scaler].apply()

    def _reporting(self, step: Function) -> Function:
        def step_and_report(*args: Any, **kwargs: Any) -> Any:
            result = step(*args, **kwargs)
            self._after_update()
            return result

        return step_and_report


def _on_weight(function: Any, args: Any) -> bool:
    if not torch.is_grad_enabled() or getattr(function, "__name__", "") in _INSPECTIONS:
        return False
    with compat.DisableTorchFunction():
        return any(tensor.is_leaf and tensor.requires_grad for tensor in tensors_in(args))
