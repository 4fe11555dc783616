"""The `parameters_grad` entries: what one backward pass gives a module's own parameters."""

from functools import partial

import torch
from torch.utils.hooks import RemovableHandle

from probe_agent.dump.record import WeightGradients
from probe_agent.pytorch.dump_entries import Entries


class ParameterGradients:
    def __init__(self, entries: Entries) -> None:
        self._entries = entries
        self._watched: dict[tuple[int, str], _Module] = {}

    def watch(self, module: torch.nn.Module, stem: str, path: str) -> None:
        """Call this for each forward. `stem` is `Module.<path>.<Class>`."""
        wanted = {"backward", "output"} <= self._entries.parts and torch.is_grad_enabled()
        if wanted and module._parameters:
            if (key := (id(module), stem)) not in self._watched:
                self._watched[key] = _Module(self._entries, stem, path)
            self._watched[key].attach(module)

    def forget(self) -> None:
        while self._watched:
            self._watched.popitem()[1].detach()


class _Module:
    def __init__(self, entries: Entries, stem: str, path: str) -> None:
        self._entries = entries
        self._entry = WeightGradients(entries.dumper, stem, entries.tensor)
        self._path = path
        self._hooks: dict[str, tuple[int, RemovableHandle]] = {}

    def attach(self, module: torch.nn.Module) -> None:
        for name, parameter in module.named_parameters(recurse=False):
            lazy = isinstance(parameter, torch.nn.UninitializedParameter)
            identity, hook = self._hooks.get(name, (0, None))
            if parameter.requires_grad and not lazy and identity != id(parameter):
                if hook is not None:
                    hook.remove()
                hook = parameter.register_hook(partial(self._arrived, name))
                self._hooks[name] = id(parameter), hook

    def detach(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1][1].remove()

    def _arrived(self, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._entries.contain(partial(self._take, name, gradient))

    def _take(self, name: str, gradient: torch.Tensor) -> None:
        if self._entry.take(self._hooks, name, gradient):
            engine = torch.autograd.Variable._execution_engine  # Some may get no gradient.
            engine.queue_callback(partial(self._entries.contain, self._entry.finish))
