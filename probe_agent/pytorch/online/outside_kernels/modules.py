"""Finds the functions of C++ extensions, and replaces functions wherever modules hold them."""

import copy
import gc
import re
import sys
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import update_wrapper
from importlib.machinery import EXTENSION_SUFFIXES
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from probe_agent.pytorch import compat
from probe_agent.runtime.patches import Function

# Their functions are the framework itself, or run what a compiler has made.
_FRAMEWORKS = ("torch", "torch_npu", "functorch", "triton", "torchair", "npugraph_ex")
# In the signature that pybind11 writes into a function's documentation.
_TENSOR = re.compile(r"^(\d+\. )?\w+\(.*(torch\.|at::)Tensor", re.MULTILINE)
# Those of Apex and DeepSpeed that only pack tensors through the dispatcher, or store them.
_MOVES_DATA = re.compile(r"(un)?flatten|cast_to_byte_tensor|aio_(read|write)|deepspeed_memcpy")


def scope_of(module: object) -> dict[str, Any]:
    """Return a module's names, without the import that a lazy module does when it is asked."""
    is_module = issubclass(type(module), ModuleType)
    scope: dict[str, Any] = object.__getattribute__(module, "__dict__") if is_module else {}
    return scope


def loaded_modules() -> list[object]:
    """`cpp_extension.load` may leave its modules out of `sys.modules`."""
    versions = compat.loaded("torch.utils.cpp_extension", "JIT_EXTENSION_VERSIONER")
    if getattr(versions, "entries", None):
        return [each for each in gc.get_objects() if type(each) is ModuleType]
    return list(sys.modules.values())


def extension_functions(module: object) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield the scope and name of each function of an extension that takes or gives a tensor."""
    scope = scope_of(module)
    is_library = str(scope.get("__file__")).endswith(tuple(EXTENSION_SUFFIXES))
    if is_library and str(scope.get("__name__")).partition(".")[0] not in _FRAMEWORKS:
        yield from _functions_in(scope)


def _functions_in(scope: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    for name, value in list(scope.items()):
        if type(value) is BuiltinFunctionType and _TENSOR.search(value.__doc__ or ""):
            if not _MOVES_DATA.fullmatch(name):
                yield scope, name
        elif (inner := scope_of(value)).get("__name__") == f"{scope['__name__']}.{name}":
            yield from _functions_in(inner)


class Replacements:
    """Functions that are replaced in modules, until `undo`."""

    def __init__(self) -> None:
        self._made: list[tuple[dict[str, Any], str, object, object]] = []

    def replace(self, scope: dict[str, Any], name: str, new: object) -> None:
        self._made.append((scope, name, scope[name], new))
        scope[name] = new

    def replace_everywhere(self, new: Mapping[int, object], modules: Iterable[object]) -> None:
        """Replace functions, by their ids, also where `from ... import` has put them."""
        for scope in map(scope_of, modules) if new else ():
            for name in _names_of(new, scope):
                self.replace(scope, name, new[id(scope[name])])

    def undo(self) -> None:
        """Put them back, also in the modules that have imported a replacement since."""
        made, self._made = self._made, []
        originals = {id(new): original_of(old) for _, _, old, new in made}
        scopes = [*(scope for scope, *_ in made), *map(scope_of, list(sys.modules.values()))]
        for scope in {id(scope): scope for scope in scopes}.values() if made else ():
            for name in _names_of(originals, scope):
                scope[name] = originals[id(scope[name])]


def _names_of(ids: Container[int], scope: dict[str, Any]) -> list[str]:
    return [name for name, value in list(scope.items()) if id(value) in ids]


def original_of(function: Any) -> Any:
    """Return the extension's function that this stands for, or else this."""
    return function._original if type(function) is _Unbound else function


def standing_for(original: Function, call: Function) -> Function:
    """Return `call` in a form that becomes a method in a class only if `original` would."""
    if isinstance(original, FunctionType):
        return update_wrapper(call, original)
    return update_wrapper(_Unbound(original, call), original, updated=())


class _Unbound:
    """It compares, prints, copies and pickles as the original, and passes for one of its class."""

    def __init__(self, original: Function, call: Function) -> None:
        self._original, self._call = original, call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)

    def __eq__(self, other: object) -> bool:
        return bool(self._original == original_of(other))

    def __hash__(self) -> int:
        return hash(self._original)

    def __repr__(self) -> str:
        return repr(self._original)

    def __copy__(self) -> Any:
        return self._copied(copy.copy(self._original))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._copied(copy.deepcopy(self._original, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._original.__reduce_ex__(protocol)

    def _copied(self, duplicate: Function) -> Function:
        return self if duplicate is self._original else duplicate
