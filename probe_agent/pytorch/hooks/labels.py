"""Labels each kernel with its API call, its module and its source line.

The last two are read from the Python stack. A backward kernel gets those of its forward call.
Autograd numbers its nodes in the order that a thread makes them. So each API call claims the
numbers that were used while it ran, and a backward kernel looks up the number of the running node.
"""

import os
import sys
import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import NamedTuple

import torch

from probe_agent.pytorch import compat
from probe_agent.runtime.folders import AGENT_FOLDER

# A job with no optimizer is one endless step. Its oldest graphs are long gone.
_MAX_NODES = 500_000
# Nodes that were made while no hook was installed belong to nobody.
_MAX_UNSEEN_NODES = 8
# Names under which wrappers keep the real module.
_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_PARALLEL = ("DistributedDataParallel", "DataParallel", "DeepSpeedEngine")
# Stock layers say nothing of where in the model they stand, so their caller is the source.
_STOCK_LAYERS = ("transformers/activations.py", "transformers/pytorch_utils.py")


class Place(NamedTuple):
    """The module and the source line of a call."""

    module: str = ""
    source: str = ""
    modules: tuple[str, ...] = ()  # All that enclose it, as `Module.<path>.<Class>`.
    recomputing: bool = False  # Whether a module was called since backward was last entered.
    in_backward: bool = False  # Whether this thread called backward, and is still inside it.


@dataclass
class Origin:
    """A call in the job's code. Its place is looked up only if it comes to matter."""

    api: str
    place: Place | None = None


class _Claim(NamedTuple):
    origin: Origin
    derived_in: int | None = None  # The backward pass that made the node, for a second derivative.


class _Thread(threading.local):
    api: Origin | None = None
    claimed = 0


class Labels:
    """The API name, direction and place of each kernel. Any thread that computes calls it."""

    def __init__(self, enclosing: bool = True) -> None:
        """`enclosing` asks for all the modules around each kernel."""
        self._places = Places(enclosing)
        self._thread = _Thread()
        self._home = threading.get_ident()
        self._counters: Counter[str] = Counter()
        self._origins: OrderedDict[tuple[int, int], _Claim] = OrderedDict()

    def begin_step(self) -> None:
        self._counters.clear()
        self._origins.clear()
        self._places.begin_step()
        self.skip_unseen()

    def skip_unseen(self) -> None:
        """Disclaim the nodes that were made while no hook was in. Call this when they go in."""
        self._thread.claimed = compat.next_node_number()

    def enter_api(self, name: str) -> bool:
        """Return False for a call that is only part of a backward formula or hook."""
        if self._thread.api is not None:
            return False
        if compat.current_node() is not None and not self._recomputing():
            return False
        # A custom autograd.Function makes its node before the first API call of its forward.
        self._claim(Origin(""), _MAX_UNSEEN_NODES)
        self._thread.api = Origin(self._numbered(name))
        return True

    def exit_api(self) -> None:
        origin, self._thread.api = self._thread.api, None
        if origin is not None:
            self._claim(origin, _MAX_NODES)

    @contextmanager
    def backward(self) -> Iterator[None]:
        outer, self._thread.api = self._thread.api, None
        try:
            yield
        finally:
            self._thread.api = outer

    def kernel(self, name: str) -> tuple[str, bool, Place]:
        """Return a kernel's API name, whether it runs backward, and its place.

        `name` is what it is called when it stands under no API.
        """
        if (origin := self._thread.api) is not None:
            return origin.api, False, self._place(origin)
        node = compat.current_node()
        place = self._places.here()
        if node is None or place.recomputing:
            origin = Origin(self._numbered(name), place)
            self._claim(origin, _MAX_UNSEEN_NODES)
            return origin.api, False, place
        origin = self._origin_of(node._sequence_nr(), place.in_backward) or Origin("", place)
        self._claim(origin, _MAX_UNSEEN_NODES, derived_in=compat.current_graph_task())
        return origin.api or self._numbered(name), True, self._place(origin)

    def _recomputing(self) -> bool:
        return torch.is_grad_enabled() or self._places.here().recomputing

    def _origin_of(self, number: int, in_own_backward: bool) -> Origin | None:
        """Return the call that made the node `number`.

        A device's autograd thread runs the nodes of the job's thread, and some of its own. It makes
        those for a reentrant checkpoint or a second derivative, and numbers them from 0.
        """
        own = self._origins.get((threading.get_ident(), number))
        home = self._origins.get((self._home, number))
        if own is not None and in_own_backward:
            return own.origin
        if own is not None and own.derived_in not in (None, compat.current_graph_task()):
            # Where both threads used the number, no label is better than a wrong one.
            return own.origin if home is None or home is own else None
        return home.origin if home is not None else None

    def _numbered(self, name: str) -> str:
        self._counters[name] += 1
        return f"{name}.{self._counters[name] - 1}"

    def _place(self, origin: Origin) -> Place:
        if origin.place is None:
            origin.place = self._places.here()
        return origin.place

    def _claim(self, origin: Origin, most: int, derived_in: int | None = None) -> None:
        first, end = self._thread.claimed, compat.next_node_number()
        if first == end:
            return
        self._thread.claimed = end
        self._place(origin)
        for number in range(max(first, end - most), end):
            self._origins[threading.get_ident(), number] = _Claim(origin, derived_in)
        while len(self._origins) > _MAX_NODES:
            self._origins.popitem(last=False)


class _Entry(NamedTuple):
    module: "weakref.ref[torch.nn.Module]"
    path: str
    full_name: str
    root: int


class Places:
    """A finder of the running code's `Place`, which learns each model as it meets it."""

    def __init__(self, enclosing: bool = True) -> None:
        """Without `enclosing`, a place's `modules` may be left empty, which is much quicker."""
        self._enclosing = enclosing
        self._roots: set[int] = set()  # That were seen to be inside no other module in this step.
        self._entries: dict[int, _Entry] = {}
        self._strangers: set[type] = set()
        self._call = compat.module_call_code()
        self._backward = (torch.autograd.backward.__code__, torch.autograd.grad.__code__)
        self._libraries = (os.path.dirname(torch.__file__) + os.sep, AGENT_FOLDER + os.sep)
        self._file_names: dict[str, str] = {}

    def begin_step(self) -> None:
        """Look again for modules that were added to the model."""
        self._strangers.clear()
        self._roots.clear()

    def here(self) -> Place:
        if not self._enclosing and self._roots and (place := self._nearby()):
            return place
        source, modules = "", []
        recomputing = entered_backward = False
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            code = frame.f_code
            if code is self._call:
                modules.append(frame.f_locals["self"])
                recomputing = recomputing or not entered_backward
            elif code is self._backward[0] or code is self._backward[1]:
                entered_backward = True
            elif not source and (name := self._file_name(code.co_filename)):
                source = f"{name}:{frame.f_lineno}"
            frame = frame.f_back
        entries = self._look_up(modules)
        if entries and entries[0].root == id(modules[-1]):
            self._roots.add(entries[0].root)
        path = entries[0].path if entries else ""
        names = tuple(entry.full_name for entry in entries)
        return Place(path, source, names, recomputing, entered_backward)

    def _nearby(self) -> Place | None:
        """Look no further than the innermost module, in the forward pass of a known model."""
        if compat.current_node() is not None:
            return None
        source, entry, call, file_names = "", None, self._call, self._file_names
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and not (source and entry):
            code = frame.f_code
            if code is call and entry is None:
                entry = self._entries.get(id(frame.f_locals["self"]))
                if entry is None or entry.root not in self._roots:
                    return None
            elif not source and (name := file_names.get(code.co_filename)) != "":
                if name is None:
                    return None
                source = f"{name}:{frame.f_lineno}"
            frame = frame.f_back
        return Place(entry.path if entry else "", source)

    def _file_name(self, path: str) -> str:
        """Return the name to report, or nothing for a library's file."""
        if (name := self._file_names.get(path)) is None:
            # torch_npu wraps many of PyTorch's functions, and may be imported after the agent.
            plugin = [f + os.sep for f in getattr(sys.modules.get("torch_npu"), "__path__", ())]
            libraries = (*self._libraries, *plugin, "<frozen")
            stock = path.startswith(libraries) or path.endswith(_STOCK_LAYERS)
            name = self._file_names[path] = "" if stock else os.path.basename(path)
        return name

    def _look_up(self, modules: list[torch.nn.Module]) -> list[_Entry]:
        """Return the entries of `modules`, innermost first, less those outside the model."""
        unknown = [module for module in modules if id(module) not in self._entries]
        if unknown and unknown[-1] is modules[-1]:
            self._learn(_owner_on_stack(modules[-1]))
        elif not self._strangers.issuperset(map(type, unknown)):
            if self._entries[id(modules[-1])].full_name == "":
                self._learn(modules[-1])
            self._strangers.update(map(type, unknown))
        return [entry for module in modules if (entry := self._entries.get(id(module)))]

    def _learn(self, root: torch.nn.Module) -> None:
        entries = self._entries
        inner = root
        while type(inner).__name__ in _PARALLEL or "_orig_mod" in inner._modules:
            inner = next(inner.children())
        for tree in (root, inner) if inner is not root else (root,):
            for name, module in tree.named_modules():
                path = ".".join(part for part in name.split(".") if part not in _WRAPPERS)
                key = id(module)
                # By id, because a module may define equality and then cannot be hashed.
                forget = weakref.ref(module, lambda _, key=key: entries.pop(key, None))  # type: ignore[misc]
                full_name = f"Module.{path}.{type(module).__name__}" if path else ""
                entries[key] = _Entry(forget, path or type(inner).__name__, full_name, id(root))


def _owner_on_stack(module: torch.nn.Module) -> torch.nn.Module:
    """Return the model that `module` is part of, if a method such as `forward` was called on it."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if isinstance(owner, torch.nn.Module) and any(m is module for m in owner.modules()):
                module = owner
        frame = frame.f_back
    return module
