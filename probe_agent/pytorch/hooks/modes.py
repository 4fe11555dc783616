"""The two hooks: one sees API calls, to name them, and the other sees the kernels.

Whatever happens in an observer, the job's call runs exactly once, and its result or its exception
passes through unchanged.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from types import FrameType
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode

from probe_agent.pytorch import compat, operators
from probe_agent.pytorch.hooks.dispatch_keys import (
    in_jobs_handler,
    run_in_parts,
    run_kernel,
    run_with_modes_inside,
)
from probe_agent.pytorch.hooks.mode_stacks import (
    DISPATCH_MODES,
    FUNCTION_MODES,
    follow_default_devices,
    follow_key_guards,
)
from probe_agent.pytorch.hooks.replaced_apis import (
    NATIVE_TYPES,
    is_upload,
    original_of,
    upload_keywords,
)
from probe_agent.pytorch.hooks.threads import AtThreadEnd, current
from probe_agent.runtime.patches import Function, Patch
from probe_proto.torch_values import PLAIN_TYPES

BACKWARDS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class Observer(Protocol):
    """What the function mode reports each API call to."""

    active: bool

    def between_calls(self, function: Any) -> None:
        """Do what is due before a call of `function`, even while not `active`. Never raise."""

    def before_api(self, function: Any, args: Any) -> None: ...
    def enter_api(
        self, function: Any, args: Any, kwargs: Any, caller: FrameType | None
    ) -> bool: ...
    def exit_api(self, returned: Sequence[object]) -> None:
        """End the call. `returned` holds the result, or nothing if it raised."""

    def backward(self) -> AbstractContextManager[None]: ...
    def fail(self, error: BaseException) -> None: ...


class KernelObserver(Protocol):
    """What the dispatch mode reports each kernel to."""

    active: bool

    def before_kernel(
        self, operator: operators.Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Callable[[object], None] | None: ...
    def fail(self, error: BaseException) -> None: ...


class _Held:
    """Which of the two modes a thread has on its stacks."""

    apis = kernels = False
    aside = False  # Whether the API hook is off its stack for now, held or not.
    asked = False  # What stands for both, where there is neither.


class _Local(threading.local):
    def __init__(self) -> None:
        self.held = _Held()
        self.at_end: AtThreadEnd | None = None


class Modes:
    """The hook of each observer that is given, to install and remove on the calling thread."""

    def __init__(
        self,
        apis: "Observer | ApiMode | None",
        kernels: KernelObserver | None = None,
        on_last_removed: Callable[[], None] | None = None,
    ) -> None:
        """`on_last_removed` is called when no thread is left with a hook."""
        self.holders: set[_Held] = set()
        self.api_mode = apis if apis is None or isinstance(apis, ApiMode) else ApiMode(apis)
        self.kernel_mode = None if kernels is None else _KernelMode(kernels)
        self._on_last_removed = on_last_removed
        self._local = _Local()
        compat.skip_our_frames()
        follow_default_devices()
        if kernels is not None:
            follow_key_guards()
            _follow_checkpoints()

    @property
    def installed(self) -> bool:
        held = self._local.held
        if self.kernel_mode is not None:
            return held.kernels
        return held.asked if self.api_mode is None else held.apis

    @property
    def has_api_hook(self) -> bool:
        return self._local.held.apis

    def set(self, installed: bool, api_hook: bool = False) -> None:
        """Do nothing where PyTorch will restore the modes; `self.installed` tells if it worked.

        That is in a hook, in backward, in the compiler, and while the job has set them aside.
        With `api_hook`, that one is in even without the other. It cannot remove itself.
        """
        thread, held = current.thread, self._local.held
        held.asked = installed
        apis = self.api_mode is not None and (installed or api_hook)
        kernels = self.kernel_mode is not None and installed
        if (apis == held.apis and kernels == held.kernels) or thread.in_api or thread.in_kernel:
            return
        if thread.api is not None or thread.in_own_kernel:
            return
        if compat.current_graph_task() != -1 or in_jobs_handler() or compat.in_compiler():
            return
        if self._local.at_end is None:
            self._local.at_end = AtThreadEnd(partial(self._move, held, False, False))
        self._move(held, apis, kernels)
        thread.has_modes, thread.unwatched = self.installed, False

    def set_api_hook_aside(self) -> Callable[[], None] | None:
        """Keep it off this thread's stack, whatever is `set`, until the result is called."""
        held = self._local.held
        if held.aside:
            return None
        # It may be held and not there, as inside its own call, or inherited from another thread.
        was_held, was_there = held.apis, FUNCTION_MODES.remove(self.api_mode)
        held.aside = was_held == was_there

        def restore() -> None:
            if held.apis if held.aside else was_there:
                FUNCTION_MODES.insert(self.api_mode)
            held.aside = False

        return restore

    def forget_other_threads(self) -> None:
        """In a forked child, which has only this one."""
        self.holders &= {self._local.held}

    def _move(self, held: _Held, apis: bool, kernels: bool) -> None:
        if kernels and not held.kernels:
            DISPATCH_MODES.insert(self.kernel_mode)
            held.kernels = True
        elif held.kernels and not kernels:
            held.kernels = not DISPATCH_MODES.remove(self.kernel_mode)
        if apis and not held.apis:
            if not held.aside:
                FUNCTION_MODES.insert(self.api_mode)
            held.apis = True
        elif held.apis and not (apis or held.kernels):
            held.apis = not (held.aside or FUNCTION_MODES.remove(self.api_mode))
        if held.apis or held.kernels:
            self.holders.add(held)
        elif held in self.holders:
            self.holders.discard(held)
            if not self.holders and self._on_last_removed is not None:
                self._on_last_removed()

    def restoring_mode(self, original: Function) -> Function:
        """Wrap a function of the compiler's, which has set the kernel hook aside, to have it on."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if not self.installed or DISPATCH_MODES.length():
                return original(*args, **kwargs)
            DISPATCH_MODES.push(self.kernel_mode)
            try:
                with self.ignoring_kernels():
                    return original(*args, **kwargs)
            finally:
                DISPATCH_MODES.remove(self.kernel_mode)

        return call

    @property
    def watching(self) -> bool:
        """Whether a kernel that the calling code ran now would be seen."""
        return not current.thread.in_own_kernel and DISPATCH_MODES.holds(self.kernel_mode)

    @contextmanager
    def ignoring_kernels(self) -> Iterator[None]:
        """Hide this block's kernels from our modes. The job's own still see them."""
        thread = current.thread
        outer, thread.in_own_kernel = thread.in_own_kernel, True
        try:
            yield
        finally:
            thread.in_own_kernel = outer


@contextmanager
def unseen() -> Iterator[None]:
    """Hide our own work on tensors, outside the kernel hook, from every mode."""
    modes = [*map(DISPATCH_MODES.at, range(DISPATCH_MODES.length()))]
    others = compat.disable_dispatch_modes() if modes else nullcontext()
    try:
        with compat.DisableTorchFunction(), others:
            yield
    except BaseException:  # A signal handler's may come while PyTorch moves the modes.
        if rest := getattr(others, "gen", None):
            rest.close()  # Or it would put them back once more, when it is freed.
        for mode in modes[DISPATCH_MODES.length() :]:
            DISPATCH_MODES.push(mode)
        raise


class ApiMode(TorchFunctionMode):
    """The hook that sees API calls."""

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self.observer = observer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if compat.is_compiling():
            return func(*args, **(kwargs or {}))
        if type(func) not in NATIVE_TYPES:
            func = original_of(func, sys._getframe().f_back)
        return self._observe(func, types, args, kwargs or {})

    def _observe(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        observer, thread = self.observer, current.thread
        if kwargs and is_upload(func):
            kwargs = upload_keywords(func, kwargs, sys._getframe(1))
        if thread.in_kernel or thread.in_own_kernel:
            return func(*args, **kwargs)
        entered, outer, returned = False, thread.in_api, []
        if not outer:
            observer.between_calls(func)
        thread.in_api = True
        try:
            if not observer.active:
                return func(*args, **kwargs)
            try:
                observer.before_api(func, args)
                if func not in BACKWARDS:
                    entered = observer.enter_api(func, args, kwargs, sys._getframe(1).f_back)
            except Exception as error:
                observer.fail(error)
            if func in BACKWARDS:
                with observer.backward():
                    return self._backward(func, types, args, kwargs)
            returned.append(func(*args, **kwargs))
            return returned[0]
        finally:
            thread.in_api = outer
            if entered:
                try:
                    observer.exit_api(returned)
                except Exception as error:
                    observer.fail(error)

    def _backward(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Run backward with this mode on, so that a checkpoint's recomputation has API names."""
        redispatch = getattr(torch.overrides, "redispatch_function", None)
        if redispatch is None or any(cls not in PLAIN_TYPES for cls in types):
            return func(*args, **kwargs)
        others = FUNCTION_MODES.length()
        FUNCTION_MODES.insert(self, below_everything=True)
        try:
            if others:  # They have their turn first, and the call then comes back here.
                return func(*args, **kwargs)
            return redispatch(func, types, args, kwargs)
        finally:
            FUNCTION_MODES.remove(self)


class _KernelMode(compat.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, observer: KernelObserver) -> None:
        compat.TorchDispatchMode.__init__(self)
        self._observer = observer
        self.on_operator: Callable[[Any, operators.Operator], None] | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise `torch.compile` silently runs the job eagerly."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """PyTorch's own wrapper would cost each call, and import Dynamo, which takes a second."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if compat.MODES_SKIP_DYNAMO and compat.in_compiled_function():
            return _without_dynamo()(self, func, types, args, kwargs)
        return self._dispatch(func, types, args, kwargs)

    def _dispatch(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        thread = current.thread
        if thread.in_own_kernel:
            return run_kernel(func, types, args, kwargs or {})
        if types and any(map(unwraps, types)):
            return NotImplemented  # The subclass runs first, and we then see its local kernels.
        outer, thread.in_kernel = thread.in_kernel, True
        try:
            return self._observe(func, types, args, kwargs or {})
        finally:
            thread.in_kernel = outer

    def _observe(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        observer, after, composite = self._observer, None, False
        has_parts = bool(current.thread.modes_above)
        if observer.active and isinstance(func, compat.OpOverload):
            try:
                operator = operators.describe(func)
                if self.on_operator is not None:
                    self.on_operator(func, operator)
                composite, has_parts = operator.composite, operator.has_parts
                if not composite:
                    with compat.DisableTorchFunction():
                        after = observer.before_kernel(operator, args, kwargs)
            except Exception as error:
                observer.fail(error)
        if composite:
            return run_in_parts(self, func, args, kwargs)
        result = (self._enter if has_parts else run_kernel)(func, types, args, kwargs)
        if after is not None:
            try:
                with compat.DisableTorchFunction():
                    after(result)
            except Exception as error:
                observer.fail(error)
        return result

    def _enter(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Run a library's operator, whose kernels are seen as calls under no API."""
        thread = current.thread
        outer = thread.api, thread.place, thread.modes_above
        # If another of ours lies below, that is the one to enter the operator.
        thread.api, thread.modes_above = None, (self, *outer[2]) if DISPATCH_MODES.length() else ()
        try:
            return run_with_modes_inside((self, *outer[2]), func, types, args, kwargs)
        finally:
            thread.api, thread.place, thread.modes_above = outer


@cache
def _follow_checkpoints() -> None:
    """Have each recomputation take the paths of its forward, for the life of the process.

    Some composites save other tensors under a dispatch mode. A checkpoint would raise, if ours
    came or went between its forward and its backward.
    """
    if (frame := compat.checkpoint_frame()) is not None:
        Patch(frame, "__init__", _recomputing_alike).apply()


def _recomputing_alike(original: Function) -> Function:
    def make(frame: object, recompute_fn: Function, *args: Any, **kwargs: Any) -> None:
        before = _kernel_modes()

        def recompute(*inputs: Any, **keywords: Any) -> Any:
            now = _kernel_modes()
            added, removed = ([], now) if not before else ([] if now else before, [])
            for mode in removed:
                DISPATCH_MODES.remove(mode)
            for mode in added:
                DISPATCH_MODES.insert(mode)
            try:
                return recompute_fn(*inputs, **keywords)
            finally:
                for mode in added:
                    DISPATCH_MODES.remove(mode)
                for mode in removed:
                    DISPATCH_MODES.insert(mode)

        original(frame, recompute, *args, **kwargs)

    return make


def _kernel_modes() -> list[_KernelMode]:
    modes = map(DISPATCH_MODES.at, range(DISPATCH_MODES.length()))
    return [mode for mode in modes if isinstance(mode, _KernelMode)]


@cache
def _without_dynamo() -> Function:
    function: Function = compat.disable_dynamo(_KernelMode._dispatch)
    return function


def unwraps(cls: type) -> bool:
    return cls not in PLAIN_TYPES and cls.__name__ not in ("FakeTensor", "FunctionalTensor")
