"""Wraps Triton's launches, the functions of C++ extensions, and those that `--kernel` names.

One that is named is checked as `checked_kernel` would have it. Any other gets a SKIP, and is a gap.
"""

import inspect
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.machinery import ExtensionFileLoader
from typing import Any, Protocol

from probe_agent.online.task import OnlineTask
from probe_agent.pytorch import compat
from probe_agent.pytorch.hooks.threads import current
from probe_agent.pytorch.online.device_graphs.recording import Recording
from probe_agent.pytorch.online.outside_kernels import modules
from probe_agent.pytorch.online.outside_kernels.calls import (
    Binder,
    Observer,
    custom_operator,
    parameters_of,
)
from probe_agent.pytorch.operators import Operator
from probe_agent.runtime import kernel_names
from probe_agent.runtime.import_watch import ImportWatch
from probe_agent.runtime.kernel_names import KernelName
from probe_agent.runtime.patches import Function, Patch
from probe_proto import config
from probe_proto.torch_values import tensors_in

_LAUNCHERS = {
    "triton.runtime.jit": "JITFunction",
    "triton.runtime.interpreter": "InterpretedFunction",
}
_AUTOTUNER = "triton.runtime.autotuner"
_SCRIPT = "__main__"
_TRITON, _EXTENSION = "Triton kernel", "extension's function"


class Host(Protocol):
    """What `Capture` does for these kernels."""

    def running(self) -> Observer | None: ...
    def run_contained(self, action: Callable[[], object]) -> None: ...
    def fail(self, error: BaseException) -> None: ...


@dataclass
class _Kernel:
    """A function that is wrapped, or a Triton kernel."""

    module: str
    function: str
    kind: str
    bind: Binder
    named: KernelName | None

    def operator(self, arguments: Mapping[str, Any]) -> Operator:
        """Its overload is its module, since many extensions have a `forward`."""
        writes = self.named.writes if self.named else frozenset()
        if writes is None:
            writes = frozenset(key for key, value in arguments.items() if tensors_in(value))
        name, overload = _word(self.function), _word(self.module.rpartition(".")[2].strip("_"))
        return custom_operator(
            name, overload, tuple(arguments), writes, "" if self.named else self.gap
        )

    @property
    def gap(self) -> str:
        name = f"{self.module}.{self.function}"
        return (
            f"the {self.kind} {name} is not checked, since it bypasses the dispatcher; to check "
            f"it, add --kernel {name}, and give the server a plugin for custom.{self.function}"
        )


class _Tuning(threading.local):
    """A launch that is timed is left alone, or the job might choose another configuration."""

    is_timed = False


class OutsideKernels:
    """The wrappers. One thread at a time installs them, and any thread calls them."""

    def __init__(self, task: OnlineTask, host: Host) -> None:
        self._task = task
        self._host = host
        self._names = [kernel_names.parse(text) for text in task.settings.kernels]
        self.sought = list(self._names)  # Those that no wrapper has yet.
        self._uncalled = set(self._names)
        watched = [*_LAUNCHERS, _AUTOTUNER, *(name.module for name in self._names if name.module)]
        self._imports = ImportWatch(watched, partial(host.run_contained, self.look_around))
        self._installed = False
        self._patches: dict[tuple[type, str], Patch] = {}
        self._replacements = modules.Replacements()
        self._triton_kernels: dict[Function, _Kernel] = {}
        self._tuning = _Tuning()

    def set(self, installed: bool) -> None:
        if installed == self._installed:
            return
        self._installed = installed
        self._imports.set(installed)
        if not installed:
            while self._patches:
                self._patches.popitem()[1].undo()
            self._replacements.undo()
            return
        self._patch(ExtensionFileLoader, "exec_module", self._loading)
        loaded = modules.loaded_modules()
        found = (each for module in loaded for each in modules.extension_functions(module))
        new = {id(scope[name]): self._wrap_extension(scope, name) for scope, name in found}
        self._replacements.replace_everywhere(new, loaded)
        self.look_around()

    def look_around(self) -> None:
        """Wrap what the job has imported or defined since."""
        if not self._installed:
            return
        for module, name in _LAUNCHERS.items():
            self._patch(compat.loaded(module, name), "run", self._launching)
        self._patch(compat.loaded(_AUTOTUNER, "Autotuner"), "_bench", self._timing)
        self.seek()

    def seek(self) -> None:
        """Look for the names that are `sought`. The job's script may define one at any time."""
        for name in list(self.sought):
            value = modules.scope_of(sys.modules.get(name.module or _SCRIPT)).get(name.function)
            if (inner := _triton_function(value)) is not None:
                self._add_triton_kernel(inner, name)
            elif callable(value) and not isinstance(value, type):
                function, place = (
                    modules.original_of(value),
                    (name.module or _SCRIPT, name.function),
                )
                kind = "function" if function is value else _EXTENSION
                wrapper = self._wrap(function, self._describe(function, kind, *place, name))
                self._replacements.replace_everywhere({id(value): wrapper}, [*sys.modules.values()])

    def gaps(self) -> Iterator[str]:
        """Yield a reason for each name that has not been called, as the check ends."""
        for name in sorted(self._uncalled, key=str):
            module = name.module or _SCRIPT
            scope = modules.scope_of(sys.modules.get(module))
            if name not in self.sought:
                cause = "the job never called it by that name"
            elif not scope:
                cause = f"the job imported no module {module}, and no extension has that function"
            else:
                cause = f"{module} has no such function{config.suggestion(name.function, [*scope])}"
            yield f"--kernel {name} was not checked: {cause}"

    def _patch(self, owner: type | None, name: str, wrap: Callable[[Function], Function]) -> None:
        if owner is not None and (owner, name) not in self._patches:
            patch = self._patches[owner, name] = Patch(owner, name, wrap)
            patch.apply()

    def _describe(
        self, function: Function, kind: str, module: str, name: str, named: KernelName | None = None
    ) -> _Kernel:
        named = named or next((each for each in self._names if each.matches(module, name)), None)
        parameters, bind = parameters_of(function)
        if named in self.sought:
            self.sought.remove(named)
        if (
            named
            and parameters
            and (unknown := sorted((named.writes or frozenset()) - set(parameters)))
        ):
            cause = f"it takes {', '.join(parameters)}, and no {unknown[0]}"
            self._task.note_gap(f"--kernel {named} is not checked: {cause}", in_any_step=True)
            self._uncalled.discard(named)
            named = None
        return _Kernel(module, name, kind, bind, named)

    # Extensions and Python functions.

    def _loading(self, original: Function) -> Function:
        def exec_module(loader: object, module: object) -> None:
            original(loader, module)
            if self._installed:
                self._host.run_contained(partial(self._wrap_module, module))

        return exec_module

    def _wrap_module(self, module: object) -> None:
        for scope, name in modules.extension_functions(module):
            self._replacements.replace(scope, name, self._wrap_extension(scope, name))

    def _wrap_extension(self, scope: dict[str, Any], name: str) -> Function:
        kernel = self._describe(scope[name], _EXTENSION, scope["__name__"], name)
        return self._wrap(scope[name], kernel)

    def _wrap(self, function: Function, kernel: _Kernel) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if compat.is_compiling() or (observer := self._observer(kernel)) is None:
                return function(*args, **kwargs)
            result = self._run(observer, kernel, args, kwargs, partial(function, *args, **kwargs))
            if kernel.named and kernel.kind == _EXTENSION:
                self._host.run_contained(partial(self._note_backward, kernel, result))
            return result

        return modules.standing_for(function, call)

    def _note_backward(self, kernel: _Kernel, result: object) -> None:
        with compat.DisableTorchFunction():
            nodes = [tensor.grad_fn for tensor in tensors_in(result)]
        if any("CppNode" in node.name() for node in nodes if node is not None):
            self._task.note_gap(
                f"the backward of {kernel.module}.{kernel.function} is written in C++, so kernels "
                "that it launches by itself are not seen"
            )

    # Triton.

    def _launching(self, original: Function) -> Function:
        def run(launcher: Any, /, *args: Any, **kwargs: Any) -> Any:
            launch = partial(original, launcher, *args, **kwargs)
            if compat.is_compiling() or kwargs.get("warmup") or self._tuning.is_timed:
                return launch()
            if (kernel := self._triton_kernel(launcher)) is None or (
                observer := self._observer(kernel)
            ) is None:
                return launch()
            compiled = []  # What a launch returns is no value of the kernel's.
            given = {key: _plain(kwargs[key]) for key in launcher.arg_names if key in kwargs}
            self._run(
                observer, kernel, [*map(_plain, args)], given, lambda: compiled.append(launch())
            )
            return compiled[0]

        return run

    def _triton_kernel(self, launcher: Any) -> _Kernel | None:
        try:
            if (function := launcher.fn) not in self._triton_kernels:
                self._add_triton_kernel(function)
            return self._triton_kernels[function]
        except Exception as error:
            self._host.fail(error)
            return None

    def _add_triton_kernel(self, function: Function, named: KernelName | None = None) -> None:
        place = function.__module__, function.__name__
        self._triton_kernels[function] = self._describe(function, _TRITON, *place, named)

    def _timing(self, original: Function) -> Function:
        def bench(*args: Any, **kwargs: Any) -> Any:
            outer, self._tuning.is_timed = self._tuning.is_timed, True
            try:
                return original(*args, **kwargs)
            finally:
                self._tuning.is_timed = outer

        return bench

    # Each call.

    def _observer(self, kernel: _Kernel) -> Observer | None:
        if not self._installed:
            return None
        if kernel.named:
            self._uncalled.discard(kernel.named)
        if (recording := Recording.running()) is not None:
            return recording
        # One inside an operator is part of that operator's call.
        return self._host.running() if kernel.named or not current.thread.in_kernel else None

    def _run(
        self,
        observer: Observer,
        kernel: _Kernel,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        run: Callable[[], object],
    ) -> object:
        if (arguments := kernel.bind(args, kwargs)) is None:
            return run()
        if not kernel.named and kernel.kind == _EXTENSION and _only_prepares_data(arguments):
            return run()
        if not kernel.named and isinstance(observer, Recording):
            self._task.note_unseen(kernel.gap)
        return observer.run_kernel(kernel.operator(arguments), arguments, run)


def _only_prepares_data(arguments: Mapping[str, Any]) -> bool:
    """Whether its tensors are at most the host's integers, as a tokenizer's or a decoder's are."""
    with compat.DisableTorchFunction():
        tensors = tensors_in(*arguments.values())
        return all(t.is_cpu and not (t.is_floating_point() or t.is_complex()) for t in tensors)


def _triton_function(value: Any) -> Function | None:
    """Return the function in a Triton kernel, which autotuners and heuristics may enclose."""
    if not any(cls.__module__.startswith("triton.") for cls in type(value).__mro__):
        return None
    while not inspect.isfunction(value) and value is not None:
        value = getattr(value, "fn", None)
    return value


def _plain(value: Any) -> Any:
    """Return a `tl.constexpr` as its value, and a Triton dtype as its name."""
    if not type(value).__module__.startswith("triton.language"):
        return value
    return _plain(value.value) if hasattr(value, "value") else str(value)


def _word(text: str) -> str:
    return re.sub(r"\W", "_", text, flags=re.ASCII)[:100] or "default"
