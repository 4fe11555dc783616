"""Runs a dump in a PyTorch process."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.nn import Module

from probe_agent.dump import overflow
from probe_agent.dump.adapter import Names
from probe_agent.dump.dumper import Dumper, Skip
from probe_agent.dump.function_traits import Kind, Risk
from probe_agent.dump.recorder import OpenCall, ParameterEntry
from probe_agent.dump.settings import DumpSettings
from probe_agent.pytorch import compat, distributed
from probe_agent.pytorch.dump import functions
from probe_agent.pytorch.dump.calls import ParameterHooks, TorchCall, tensors_in
from probe_agent.pytorch.dump.tensors import TorchTensors
from probe_agent.pytorch.hooks.api_names import api_name
from probe_agent.pytorch.hooks.labels import Places
from probe_agent.pytorch.hooks.lifecycle import ModeLifecycle
from probe_agent.pytorch.hooks.modes import Modes
from probe_agent.pytorch.hooks.module_hooks import ModuleHook
from probe_agent.runtime.lifecycle import Lifecycle
from probe_agent.runtime.patches import Function, Patch
from probe_proto.errors import UsageError

_IN_ANOTHER_THREAD = (
    "a model runs in another thread, whose calls are not dumped; "
    "call a PrecisionDebugger's start() and stop() in that thread"
)


class _RunningCalls(threading.local):
    """The APIs and modules that one thread is inside."""

    def __init__(self) -> None:
        self.apis: list[OpenCall] = []
        self.modules: list[Module] = []
        self.names = Names()  # Of the modules that are running.


class DumpCapture(ModeLifecycle[Dumper]):
    """Passes the calls of APIs and modules to a `Recorder`, on the job's and autograd's threads.

    It has no hook on kernels, so each of them is the one that would run without it. No hook is put
    on the job's modules, where it would be copied and saved with them, and none of PyTorch's
    backward hooks is used, since they add nodes to the graph and forbid in-place calls.
    """

    def __init__(
        self, settings: DumpSettings, launched: bool, manual: bool, by_batches: bool = False
    ) -> None:
        dumper = Dumper(settings, "pytorch", str(torch.__version__), distributed.find_rank)
        self._module_names = _ModuleNames()
        self._settings = settings
        self._running = _RunningCalls()
        self._recorder = overflow.make_recorder(dumper, TorchTensors(dumper))
        self._parameters: dict[tuple[int, str], ParameterHooks] = {}  # By module's id and name.
        self._module_patch = Patch(Module, compat.MODULE_CALL, self._observed)
        self._sees_modules = False
        self._unit: tuple[Module, str] | None = None
        self._joined_in: tuple[int, bool] | None = None
        self._hooked_in: int | None = None  # The last step in which dumping was on.
        self._batches = _BatchSteps(self) if by_batches else None
        manual = manual or by_batches
        sees_apis = settings.dumps_apis or not manual  # Steps may have to be counted by them.
        self._other_threads: ModuleHook | None = None
        super().__init__(dumper, Modes(self if sees_apis else None), launched, manual)

    def pause(self) -> None:
        super().pause()
        with self._guard():
            self._unhook_parameters()
            self.task.flush()

    def close(self, withdrawn: bool = False) -> None:
        if self._batches is not None:
            self._batches.remove()
        super().close(withdrawn)

    def name_modules(self, model: object) -> None:
        if self._settings.tracks_modules and not self.task.over:
            self._module_names.use(model)

    def dump_as_unit(self, unit: tuple[Module, str] | None) -> None:
        """From now on, dump this module under this name and no other call. None ends that."""
        with self._guard():
            self._unit = None if self._settings.checks_overflow else unit

    # What the hooks report.

    def enter_api(self, function: Any, args: Any, kwargs: Any, caller: FrameType | None) -> bool:
        if not self._settings.dumps_apis or not self.task.wanted:
            return False
        name = api_name(function, caller)
        kind = functions.kind_of(name, function)
        if kind.risk is Risk.NONE or (name == "Tensor.__getitem__" and _only_slices(args[1])):
            if getattr(function, "__name__", "") != "__get__":
                self.task.count(Skip.NOT_COMPUTING)
            return False
        call = self._contain(partial(self._begin_api, name, kind, args, kwargs, caller))
        if call is not None:
            self._running.apis.append(call)
            if name.startswith("Aten."):
                call.entry.context["library"] = _library_of(function)
        return call is not None

    def exit_api(self, returned: Sequence[object]) -> None:
        self._contain(partial(self._recorder.end, self._running.apis.pop(), returned))

    def backward(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _begin_api(
        self, name: str, kind: Kind, args: Any, kwargs: Any, caller: FrameType | None
    ) -> OpenCall | None:
        if not self._takes_part():
            return None
        if self._unit is not None:
            self.task.count(Skip.IN_MODULE_DUMP)
            return None
        if (names := self._recorder.name_api(name, self._running.names, kind)) is None:
            return None
        if kwargs.get("inplace"):
            kind = kind._replace(in_place=True)
        args, kwargs = functions.as_written(args, kwargs, caller)
        return self._begin(TorchCall(names, args, kwargs, kind, self._module_names, self._contain))

    def _observed(self, original: Function) -> Function:
        """Return the replacement of the method that runs a module."""

        def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if compat.is_compiling() or (leave := self._enter_module(module, args, kwargs)) is None:
                return original(module, *args, **kwargs)
            returned = []
            try:
                returned.append(original(module, *args, **kwargs))
                return returned[0]
            finally:
                leave(returned)

        return call

    def _enter_module(
        self, module: Module, args: Any, kwargs: Any
    ) -> Callable[[Sequence[object]], None] | None:
        """Return what to call afterwards, with the result in a list, or nothing if it raised."""
        if not self._sees_this_thread():
            return None
        running = self._running
        outer, depth = running.names, len(running.modules)
        call = self._contain(partial(self._begin_module, module, args, kwargs))
        running.modules.append(module)

        def leave(returned: Sequence[object]) -> None:
            running.names = outer
            del running.modules[depth:]
            if call is not None:
                self._contain(partial(self._end_module, module, call, returned))

        return leave

    def _begin_module(self, module: Module, args: Any, kwargs: Any) -> OpenCall | None:
        running, unit = self._running, self._unit
        path = self._module_names.path(module, running.modules)
        if unit is not None and unit[0] is not module:
            self.task.count(Skip.IN_MODULE_DUMP)
            return None
        if not (path or unit) or not self._takes_part():
            return None
        stem = f"Module.{unit[1] if unit else path}.{type(module).__name__}"
        names = running.names = self._recorder.name_module(stem, running.names)
        if not (self._settings.dumps_modules or unit):
            return None
        if self._settings.dumps_parameter_gradients and torch.is_grad_enabled():
            self._hook_parameters(module, stem)
        places = self._module_names
        return self._begin(TorchCall(names, args, kwargs, None, places, self._contain, path))

    def _end_module(self, module: Module, call: OpenCall, returned: Sequence[object]) -> None:
        self._recorder.end(call, returned, dict(module.named_parameters(recurse=False)))

    def _before_any_module(self, module: Module, args: object) -> None:
        if not self._sees_this_thread() and vars(module).get("_parameters") and self.task.wanted:
            self.task.count(Skip.OTHER_THREAD)
            self.task.say_once("thread", _IN_ANOTHER_THREAD)

    # Inside.

    def _sees_this_thread(self) -> bool:
        return self._hooks.installed or compat.current_node() is not None

    def _begin(self, call: TorchCall) -> OpenCall | None:
        if call.is_traced:
            self.task.count(Skip.TRACED)
            return None
        return self._recorder.begin(call)

    def _hook_parameters(self, module: Module, stem: str) -> None:
        if module._parameters:
            if (key := (id(module), stem)) not in self._parameters:
                entry = ParameterEntry(self._recorder, stem)
                self._parameters[key] = ParameterHooks(entry, self._contain)
            self._parameters[key].attach(module)

    def _unhook_parameters(self) -> None:
        while self._parameters:
            self._parameters.popitem()[1].detach()

    def _takes_part(self) -> bool:
        """Within a step, only a new process group can change the rank."""
        now = self.task.step, distributed.has_group()
        if now != self._joined_in and self._join():
            self._joined_in = now
        return now == self._joined_in and self.task.wanted

    def _set_hooks(self, installed: bool) -> None:
        super()._set_hooks(installed)
        if installed:
            self._hooked_in = self.task.step
        if installed and self._other_threads is None:
            self._other_threads = ModuleHook(self._before_any_module)
        elif self._other_threads is not None and not installed:
            self._other_threads.remove()
            self._other_threads = None
        wanted = installed and (self._settings.tracks_modules or self._unit is not None)
        if wanted and not self._sees_modules:
            self._module_patch.apply()
            self._sees_modules = True
        elif self._sees_modules and not wanted:
            before = getattr(Module, compat.MODULE_CALL)
            self._module_patch.undo()
            # If the job has wrapped ours, ours stays, and another would see each call twice.
            self._sees_modules = getattr(Module, compat.MODULE_CALL) is before

    def _end_step(self) -> None:
        self._unhook_parameters()
        if self._hooked_in == self.task.step:  # Or the step after the last would get a dump.
            for _ in range(self._unseen_functions()):
                self.task.count(Skip.COMPILED)
        self._hooked_in = None
        self._module_names.begin_step()


class _ModuleNames(Places):
    """Modules' paths in the model that the job gave, or else in the outermost module that runs."""

    def __init__(self) -> None:
        super().__init__()
        self._given: dict[int, tuple[weakref.ref[Module], str]] | None = None

    def use(self, model: object) -> None:
        models: Any = model if isinstance(model, list | tuple) else [model]
        if not models or not all(isinstance(each, Module) for each in models):
            raise UsageError(
                f"model is a {type(model).__name__}; give a torch.nn.Module, or a list of them"
            )
        self._given = {}
        for index, each in enumerate(models):
            for path, module in each.named_modules(prefix=str(index) if models is model else ""):
                if module is not each:
                    self._given.setdefault(id(module), (weakref.ref(module), path))

    def path(self, module: Module, enclosing: Sequence[Module]) -> str:
        """Return nothing for the model itself, and for a module that is no part of it."""
        if self._given is not None:
            reference, path = self._given.get(id(module), (None, ""))
            return path if reference is not None and reference() is module else ""
        if id(module) not in self._entries:
            self._look_up([module, *reversed(enclosing)])
        entry = self._entries.get(id(module))
        return entry.path if entry is not None and entry.full_name else ""


class _BatchSteps:
    """Counts steps by a DataLoader's batches, for `enable_dataloader`.

    Fetching a batch is part of no step, and neither is what follows a loader's last.
    """

    def __init__(self, lifecycle: Lifecycle[Any]) -> None:
        self._lifecycle = lifecycle
        self._thread = threading.get_ident()
        self._fetching = self._began = False
        self._patch = Patch(
            compat.DataLoaderIterator, "__next__", lambda fetch: lambda it: self._fetch(fetch, it)
        )
        self._patch.apply()

    def remove(self) -> None:
        self._patch.undo()

    def _fetch(self, fetch: Function, iterator: Any) -> Any:
        if self._fetching or threading.get_ident() != self._thread:  # A loader inside a dataset.
            return fetch(iterator)
        self._lifecycle.pause()
        self._fetching = True
        try:
            batch = fetch(iterator)
        finally:
            self._fetching = False
        if self._began:
            self._lifecycle.step()
        self._began = True
        self._lifecycle.resume()
        return batch


def _library_of(operator: Any) -> str:
    """Any library's operator is named `Aten`, though it may only share a name with one of ATen."""
    namespace: str = getattr(operator, "overloadpacket", operator)._qualified_op_name.split("::")[0]
    return "" if namespace == "aten" else namespace


def _only_slices(index: object) -> bool:
    """Such indexing gives a view."""
    parts = index if isinstance(index, tuple) else (index,)
    return not tensors_in(parts) and not any(isinstance(part, list) for part in parts)
