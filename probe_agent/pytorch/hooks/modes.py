"""The two hooks: one sees API calls, to name them, and the other sees the kernels.

Whatever happens in an observer, the job's call runs exactly once, and its result or its exception
passes through unchanged.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode

from probe_agent.pytorch import compat, operators
from probe_agent.pytorch.hooks.dispatch_keys import in_jobs_handler, run_in_parts, run_kernel
from probe_agent.pytorch.hooks.mode_stacks import (
    DISPATCH_MODES,
    FUNCTION_MODES,
    follow_default_devices,
    follow_key_guards,
)
from probe_agent.pytorch.hooks.replaced_apis import NATIVE_TYPES, original_of
from probe_agent.runtime.patches import Function
from probe_proto.torch_values import PLAIN_TYPES

_BACKWARDS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class Observer(Protocol):
    """What the function mode reports each API call to."""

    active: bool

    def before_api(self, function: Any, args: Any) -> None: ...
    def while_idle(self) -> None: ...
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


class _Thread(threading.local):
    in_api = False
    in_kernel = False
    in_own_kernel = False
    has_modes = False


class Modes:
    """The hook of each observer that is given, to install and remove on the calling thread."""

    def __init__(self, apis: Observer | None, kernels: KernelObserver | None = None) -> None:
        self.installed = False
        self._thread = _Thread()
        self._function_mode = None if apis is None else _ApiMode(apis, self._thread)
        self._dispatch_mode = None if kernels is None else _KernelMode(kernels, self._thread)
        pairs = (FUNCTION_MODES, self._function_mode), (DISPATCH_MODES, self._dispatch_mode)
        self._pairs = [(stack, mode) for stack, mode in pairs if mode is not None]
        compat.skip_our_frames()
        follow_default_devices()
        if kernels is not None:
            follow_key_guards()

    def set(self, installed: bool) -> None:
        """Do nothing where PyTorch will restore the modes; `self.installed` tells if it worked.

        That is in a hook, in backward, in the compiler, and while the job has set them aside.
        """
        if installed == self.installed or self._thread.in_api or self._thread.in_kernel:
            return
        if compat.current_graph_task() != -1 or in_jobs_handler() or compat.in_compiler():
            return
        if installed or all(stack.holds(mode) for stack, mode in self._pairs):
            self.installed = self._thread.has_modes = installed
            for stack, mode in self._pairs:
                (stack.insert if installed else stack.remove)(mode)

    def restoring_mode(self, original: Function) -> Function:
        """Wrap a function of the compiler's, which has set the kernel hook aside, to have it on."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if not self._thread.has_modes or DISPATCH_MODES.length():
                return original(*args, **kwargs)
            DISPATCH_MODES.push(self._dispatch_mode)
            try:
                with self.ignoring_kernels():
                    return original(*args, **kwargs)
            finally:
                DISPATCH_MODES.remove(self._dispatch_mode)

        return call

    @property
    def watching(self) -> bool:
        """Whether a kernel that the calling code ran now would be seen."""
        return not self._thread.in_own_kernel and DISPATCH_MODES.holds(self._dispatch_mode)

    @contextmanager
    def ignoring_kernels(self) -> Iterator[None]:
        """Hide this block's kernels from our modes. The job's own still see them."""
        self._thread.in_own_kernel = True
        try:
            yield
        finally:
            self._thread.in_own_kernel = False


@contextmanager
def unseen() -> Iterator[None]:
    """Hide our own work on tensors, outside the kernel hook, from every mode."""
    others = compat.disable_dispatch_modes() if DISPATCH_MODES.length() else nullcontext()
    with compat.DisableTorchFunction(), others:
        yield


class _ApiMode(TorchFunctionMode):
    def __init__(self, observer: Observer, thread: _Thread) -> None:
        super().__init__()
        self._observer = observer
        self._thread = thread

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if compat.is_compiling():
            return func(*args, **(kwargs or {}))
        if type(func) not in NATIVE_TYPES:
            func = original_of(func, sys._getframe().f_back)
        return self._observe(func, types, args, kwargs or {})

    def _observe(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        observer, thread = self._observer, self._thread
        if thread.in_kernel or thread.in_own_kernel:
            return func(*args, **kwargs)
        entered, outer, returned = False, thread.in_api, []
        thread.in_api = True
        try:
            if not observer.active:
                observer.while_idle()
                return func(*args, **kwargs)
            try:
                observer.before_api(func, args)
                if func not in _BACKWARDS:
                    entered = observer.enter_api(func, args, kwargs, sys._getframe(1).f_back)
            except Exception as error:
                observer.fail(error)
            if func in _BACKWARDS:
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

    def __init__(self, observer: KernelObserver, thread: _Thread) -> None:
        compat.TorchDispatchMode.__init__(self)
        self._observer = observer
        self._thread = thread

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise `torch.compile` silently runs the job eagerly."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._thread.in_own_kernel:
            return run_kernel(func, types, args, kwargs or {})
        if any(unwraps(cls) for cls in types):
            return NotImplemented  # The subclass runs first, and we then see its local kernels.
        outer, self._thread.in_kernel = self._thread.in_kernel, True
        try:
            return self._observe(func, types, args, kwargs or {})
        finally:
            self._thread.in_kernel = outer

    def _observe(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        observer, after, composite = self._observer, None, False
        if observer.active and isinstance(func, compat.OpOverload):
            try:
                operator = operators.describe(func)
                composite = operator.composite and operator.computes
                if not composite:
                    with compat.DisableTorchFunction():
                        after = observer.before_kernel(operator, args, kwargs)
            except Exception as error:
                observer.fail(error)
        if composite:
            return run_in_parts(self, func, args, kwargs)
        result = run_kernel(func, types, args, kwargs)
        if after is not None:
            try:
                with compat.DisableTorchFunction():
                    after(result)
            except Exception as error:
                observer.fail(error)
        return result


def unwraps(cls: type) -> bool:
    return cls not in PLAIN_TYPES and cls.__name__ not in ("FakeTensor", "FunctionalTensor")
