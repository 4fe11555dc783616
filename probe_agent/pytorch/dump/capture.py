"""Runs a dump in a PyTorch process."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from probe_agent.dump.dumper import Dumper, Skip
from probe_agent.dump.entries import Names
from probe_agent.dump.kinds import Kind, Risk
from probe_agent.dump.settings import DumpSettings
from probe_agent.pytorch import distributed
from probe_agent.pytorch.dump import signatures
from probe_agent.pytorch.dump.entries import Entries, OpenCall, ParameterGradients, tensors_in
from probe_agent.pytorch.dump.module_calls import Module, ModuleCalls, ModuleNames
from probe_agent.pytorch.dump.overflow_entries import OverflowEntries
from probe_agent.pytorch.dump.signatures import Kinds
from probe_agent.pytorch.hooks.api_names import api_name
from probe_agent.pytorch.hooks.lifecycle import ModeLifecycle
from probe_agent.pytorch.hooks.modes import Modes
from probe_agent.runtime.lifecycle import Lifecycle


class Batches:
    """Fetching a batch is part of no step, and neither is what follows a loader's last."""

    def __init__(self, lifecycle: Lifecycle[Any]) -> None:
        self._lifecycle = lifecycle
        self._thread = threading.get_ident()
        self._fetching = self._began = False
        self._original: Any = _BaseDataLoaderIter.__next__

        @functools.wraps(self._original)
        def fetch(iterator: Any) -> Any:
            return self._fetch(iterator)

        self._replacement: Any = fetch
        _BaseDataLoaderIter.__next__ = self._replacement  # type: ignore[method-assign, assignment]

    def remove(self) -> None:
        if _BaseDataLoaderIter.__next__ is self._replacement:
            _BaseDataLoaderIter.__next__ = self._original  # type: ignore[method-assign]

    def _fetch(self, iterator: Any) -> Any:
        if self._fetching or threading.get_ident() != self._thread:  # A loader inside a dataset.
            return self._original(iterator)
        self._lifecycle.pause()
        self._fetching = True
        try:
            batch = self._original(iterator)
        finally:
            self._fetching = False
        if self._began:
            self._lifecycle.step()
        self._began = True
        self._lifecycle.resume()
        return batch


class _Thread(threading.local):
    def __init__(self) -> None:
        self.apis: list[OpenCall] = []
        self.modules: list[Module] = []
        self.names = Names()  # Of the modules that are running.


class DumpCapture(ModeLifecycle[Dumper]):
    """It needs no hook on kernels, so each of them is the one that would run without it."""

    @classmethod
    def begin(
        cls, settings: DumpSettings, *, launched: bool, manual: bool, by_batches: bool = False
    ) -> DumpCapture:
        cls.make_room()
        capture = Lifecycle.current = cls(settings, launched, manual, by_batches)
        return capture

    def __init__(
        self, settings: DumpSettings, launched: bool, manual: bool, by_batches: bool
    ) -> None:
        dumper = Dumper(settings, "pytorch", str(torch.__version__), distributed.find_rank)
        self._module_names = ModuleNames()
        self._settings = settings
        self._least_risk = Risk[settings.risk_level]
        self._running = _Thread()
        self._kinds = Kinds()
        self._hunts = settings.task == "overflow_check"
        entries = OverflowEntries if self._hunts else Entries
        self._entries = entries(dumper, self._module_names, self._contain)
        self._parameters = ParameterGradients(self._entries)
        self._module_calls = ModuleCalls(self._enter_module)
        self._unit: tuple[Module, str] | None = None
        self._joined_in: tuple[int, bool] | None = None
        self._hooked_in: int | None = None  # The last step in which dumping was on.
        self._batches = Batches(self) if by_batches else None
        manual = manual or by_batches
        sees_apis = settings.dumps_apis or not manual  # Steps may have to be counted by them.
        super().__init__(dumper, Modes(self if sees_apis else None), launched, manual)

    def pause(self) -> None:
        super().pause()
        with self._guard():
            self._parameters.forget()
            self._task.flush()

    def close(self, withdrawn: bool = False) -> None:
        if self._batches is not None:
            self._batches.remove()
        super().close(withdrawn)

    def name_modules(self, model: object) -> None:
        """Raises UsageError."""
        if self._settings.tracks_modules and not self._task.over:
            self._module_names.use(model)

    def dump_as_unit(self, unit: tuple[Module, str] | None) -> None:
        """From now on, dump this module under this name and no other call. None ends that."""
        with self._guard():
            self._unit = None if self._hunts else unit

    # What the hooks report.

    def enter_api(self, function: Any, args: Any, kwargs: Any, caller: FrameType | None) -> bool:
        if not self._settings.dumps_apis or not self._task.wanted:
            return False
        name = api_name(function, caller)
        kind = self._kinds.of(name, function)
        if kind.risk is Risk.NONE or (name == "Tensor.__getitem__" and _only_slices(args[1])):
            if getattr(function, "__name__", "") != "__get__":
                self._task.count(Skip.NOT_COMPUTING)
            return False
        call = self._contain(partial(self._begin_api, name, kind, args, kwargs, caller))
        if call is not None:
            self._running.apis.append(call)
            if name.startswith("Aten."):
                call.record.context["library"] = _library_of(function)
        return call is not None

    def exit_api(self, returned: Sequence[object]) -> None:
        self._contain(partial(self._entries.end, self._running.apis.pop(), returned))

    def backward(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _begin_api(
        self, name: str, kind: Kind, args: Any, kwargs: Any, caller: FrameType | None
    ) -> OpenCall | None:
        if not self._takes_part():
            return None
        if self._unit is not None:
            self._task.count(Skip.IN_MODULE_DUMP)
            return None
        numbered = f"{name}.{self._task.number(name)}"
        own = (f"{numbered}.forward", f"{numbered}.backward")
        if kind.risk < self._least_risk and not self._task.names_outright(own):
            self._task.count(Skip.RISK_LEVEL)
            return None
        if kwargs.get("inplace"):
            kind = kind._replace(in_place=True)
        args, kwargs = signatures.as_written(args, kwargs, caller)
        return self._entries.begin(self._running.names.inner(*own), args, kwargs, kind)

    def _enter_module(
        self, module: Module, args: Any, kwargs: Any
    ) -> Callable[[Sequence[object]], None] | None:
        if threading.get_ident() != self._thread and not torch._C._current_autograd_node():
            return None
        running, outer = self._running, self._running.names
        depth, call = len(running.modules), self._contain(lambda: self._begin(module, args, kwargs))
        running.modules.append(module)

        def leave(returned: Sequence[object]) -> None:
            running.names = outer
            del running.modules[depth:]
            if call is not None:
                self._contain(partial(self._end, module, call, returned))

        return leave

    def _begin(self, module: Module, args: Any, kwargs: Any) -> OpenCall | None:
        running, unit = self._running, self._unit
        path = self._module_names.path(module, running.modules)
        if unit is not None and unit[0] is not module:
            self._task.count(Skip.IN_MODULE_DUMP)
            return None
        if not (path or unit) or not self._takes_part():
            return None
        stem = f"Module.{unit[1] if unit else path}.{type(module).__name__}"
        number = self._task.number(stem)
        names = running.names.inner(f"{stem}.forward.{number}", f"{stem}.backward.{number}")
        running.names = names
        if not (self._settings.dumps_modules or unit):
            return None
        self._parameters.watch(module, stem, path)
        return self._entries.begin(names, args, kwargs, None, path)

    def _end(self, module: Module, call: OpenCall, returned: Sequence[object]) -> None:
        self._entries.end(call, returned, dict(module.named_parameters(recurse=False)))

    # Inside.

    def _takes_part(self) -> bool:
        """Within a step, only a new process group can change the rank."""
        now = self._task.step, distributed.has_group()
        if now != self._joined_in and self._join():
            self._joined_in = now
        return now == self._joined_in and self._task.wanted

    def _set_hooks(self, installed: bool) -> None:
        super()._set_hooks(installed)
        if installed:
            self._hooked_in = self._task.step
        self._module_calls.set(
            installed and (self._settings.tracks_modules or self._unit is not None)
        )

    def _begin_step(self, step: int) -> None:
        super()._begin_step(step)
        self._module_names.begin_step()

    def _end_step(self) -> None:
        self._parameters.forget()
        super()._end_step()

    def _count_compiled(self) -> None:
        if self._hooked_in == self._task.step:  # Or the step after the last would get a dump.
            self._task.count(Skip.COMPILED)


def _library_of(operator: Any) -> str:
    """Any library's operator is named `Aten`, though it may only share a name with one of ATen."""
    namespace: str = getattr(operator, "overloadpacket", operator)._qualified_op_name.split("::")[0]
    return "" if namespace == "aten" else namespace


def _only_slices(index: object) -> bool:
    """Such indexing gives a view."""
    parts = index if isinstance(index, tuple) else (index,)
    return not tensors_in(parts) and not any(isinstance(part, list) for part in parts)
