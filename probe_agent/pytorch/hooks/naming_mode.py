"""The API hook of the online check, with a short way for the calls that need only a name."""

import sys
from collections.abc import Callable
from time import monotonic
from types import FunctionType, MethodWrapperType
from typing import Any

from probe_agent.pytorch import compat
from probe_agent.pytorch.hooks.api_names import OPERATOR_CODES, plain_and_operator_names
from probe_agent.pytorch.hooks.labels import Labels
from probe_agent.pytorch.hooks.modes import BACKWARDS, ApiMode, Observer
from probe_agent.pytorch.hooks.replaced_apis import (
    NATIVE_TYPES,
    is_torchs_own,
    is_upload,
    original_of,
)
from probe_agent.pytorch.hooks.threads import current

DATA = "Tensor.data"  # The observer hears of each use.
_MOST_FUNCTIONS = 10_000
_is_compiling = compat.is_compiling
_next_node_number, _getframe, _modules = compat.next_node_number, sys._getframe, sys.modules


class NamingMode(ApiMode):
    """An `ApiMode` that tells its observer of a call only when that has asked for it."""

    __slots__ = ("_counters", "_known", "calls", "imported", "names", "on_graph", "until")

    def __init__(self, observer: Observer, labels: Labels) -> None:
        super().__init__(observer)
        # The observer sets these three. It hears of a call soon after `until`, of the first after
        # an import, and of each on a thread whose `has_modes` is not `names`.
        self.names: bool | None = None
        self.until = 0.0
        self.imported = 0
        self.calls = 0  # That it did not hear of.
        # It hears of each such call that has made nodes: the call's name and number, its arguments
        # and result, and the number of its first node. It must not raise.
        self.on_graph: Callable[[tuple[str, int], Any, Any, object, int], None] | None = None
        self._labels = labels
        self._counters = labels.counters
        # The function's names, and the function, which keeps its id from being used again.
        self._known: dict[object, tuple[str, str | None, object]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_compiling():
            return func(*args, **(kwargs or {}))
        thread = current.thread
        known = self._known.get(func if type(func) is MethodWrapperType else id(func))
        if (
            known is None
            or self.names is not thread.has_modes
            or thread.api
            or thread.in_api  # As it is throughout backward.
            or thread.in_kernel
            or thread.in_own_kernel
            or (not self.calls & 15 and monotonic() > self.until)
            or len(_modules) != self.imported
        ):
            if known is None:
                func = self._learn(func, _getframe().f_back)
            return self._observe(func, types, args, kwargs or {})
        self.calls += 1
        if not thread.has_modes:
            return func(*args, **kwargs) if kwargs else func(*args)
        name, operator_name, _ = known
        if operator_name is not None:
            caller = _getframe(1)
            if caller.f_code.co_code[caller.f_lasti] in OPERATOR_CODES:
                name = operator_name
        if thread.builds_graph and _next_node_number() != thread.claimed:
            try:
                self._labels.claim_unnamed(thread)
            except Exception as error:
                self.observer.fail(error)
        api = thread.api = name, next(self._counters[name])
        thread.place = result = None
        try:
            return (result := func(*args, **kwargs) if kwargs else func(*args))
        finally:
            thread.api = None
            if _next_node_number() != (first_node := thread.claimed):
                try:
                    self._labels.claim(thread, api, _getframe(1))
                except Exception as error:
                    self.observer.fail(error)
                if self.on_graph is not None:
                    self.on_graph(api, args, kwargs, result, first_node)

    def _learn(self, func: Any, caller: Any) -> Any:
        """Return the function to call, and remember one that is always itself."""
        if type(func) not in NATIVE_TYPES and not is_torchs_own(func):
            return original_of(func, caller)
        if len(self._known) < _MOST_FUNCTIONS and func not in BACKWARDS and not is_upload(func):
            try:
                name, operator_name = plain_and_operator_names(func)
            except Exception as error:
                self.observer.fail(error)
                return func
            # The caller of one that is written in Python lies deeper in the stack.
            if name != DATA and (operator_name is None or type(func) is not FunctionType):
                key = func if type(func) is MethodWrapperType else id(func)
                self._known[key] = name, operator_name, func
        return func
