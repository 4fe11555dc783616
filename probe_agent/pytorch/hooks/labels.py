"""Labels each kernel with its API call, its module and its source line.

The last two are read from the Python stack. A backward kernel gets those of its forward call.
Autograd numbers its nodes in the order that a thread makes them. So each API call claims the
numbers that were used while it ran, and a backward kernel looks up the number of the running node.
"""

import os
import sys
import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from probe_agent.pytorch import compat
from probe_agent.pytorch.hooks.threads import ThreadState, current
from probe_agent.runtime.folders import AGENT_FOLDER

# In a very long step, the oldest graphs are long gone.
_MAX_CLAIMS = 500_000
# Nodes that were made while no hook was installed belong to nobody.
_MAX_UNSEEN_NODES = 8
_MAX_RESOLVED = 50_000
# Names under which wrappers keep the real module.
_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_PARALLEL = ("DistributedDataParallel", "DataParallel", "DeepSpeedEngine")
# Stock layers say nothing of where in the model they stand, so their caller is the source.
_STOCK_LAYERS = (
    "transformers/activations.py", "transformers/pytorch_utils.py", "triton/runtime/jit.py",
    "triton/runtime/autotuner.py", "/typing_extensions.py",
)  # fmt: skip


class Place(NamedTuple):
    """The module and the source line of a call."""

    module: str = ""
    source: str = ""
    modules: tuple[str, ...] = ()  # All that enclose it, as `Module.<path>.<Class>`.
    recomputing: bool = False  # Whether a module was called since backward was last entered.
    in_backward: bool = False  # Whether this thread called backward, and is still inside it.


# An API's name and the call's number, or None under no API.
Api = tuple[str, int] | None
# A `Place`, or what is needed to make one: a module's path, and the code and offset of the source.
_Spot = Place | tuple[str, CodeType | None, int]
# The call that made some nodes, and the backward pass that it was part of, for a second derivative.
_Claim = tuple[Api, _Spot, int | None]


class _Claims:
    """Which calls made the nodes of one thread."""

    def __init__(self) -> None:
        self.firsts: list[int] = []
        self.rest: list[tuple[int, _Claim]] = []  # The number after the last, and the claim.
        self.owner: Labels | None = None  # That has them in its list.
        self.is_recent = False  # Whether it has had a claim since the last step began.
        self.has_modes = False  # Unlike autograd's threads.
        self.differentiates = False  # Whether the thread has called backward.
        self.in_backward = 0

    def find(self, number: int) -> _Claim | None:
        if at := bisect_right(self.firsts, number):
            end, claim = self.rest[at - 1]
            return claim if number < end else None
        return None


class Labels:
    """The API name, direction and place of each kernel. Any thread that computes calls it."""

    def __init__(self, enclosing: bool = True) -> None:
        """`enclosing` asks for all the modules around each kernel."""
        self.counters: defaultdict[str, Iterator[int]] = defaultdict(count)
        self.sees_every_kernel = True
        self._places = Places(enclosing)
        self._claims: list[_Claims] = []

    def begin_step(self) -> None:
        """Forget this step, though not while another thread may be in the middle of its own."""
        mine, kept = current.thread.claims, []
        for claims in self._claims:
            if (
                claims is not mine
                and claims.is_recent
                and claims.differentiates
                and claims.has_modes
            ):
                kept.append(claims)
            else:
                claims.owner, claims.firsts, claims.rest = None, [], []
            claims.is_recent = False
        self._claims = kept
        if not kept:
            self.counters.clear()
        self._places.begin_step()
        self.skip_unseen()

    def here(self) -> Place:
        return self._places.here()

    def skip_unseen(self) -> None:
        """Disclaim the nodes that were made while no hook was in. Call this when they go in."""
        thread = current.thread
        thread.claimed, thread.builds_graph = compat.next_node_number(), False
        if thread.module is not None and not thread.has_modes:
            self._places.joined_late[thread] = thread.passes

    def enter_api(self, name: str) -> bool:
        """Return False for a call that is only part of a backward formula or hook."""
        thread = current.thread
        if thread.api is not None:
            return False
        if compat.current_node() is not None and not self._recomputing():
            return False
        if compat.next_node_number() != thread.claimed:
            self.claim_unnamed(thread)
        thread.api, thread.place = (name, next(self.counters[name])), None
        return True

    def exit_api(self) -> None:
        thread = current.thread
        api, thread.api = thread.api, None
        if api is not None and compat.next_node_number() != thread.claimed:
            self._claim(thread, (api, thread.place or self._places.here(), None))

    def claim_unnamed(self, thread: ThreadState) -> None:
        """A custom autograd.Function makes its node before the first API call of its forward."""
        self._claim(thread, (None, self._places.here(), None), _MAX_UNSEEN_NODES)

    def claim(self, thread: ThreadState, api: Api, caller: FrameType | None) -> None:
        """Do what is left of `exit_api` for a call that made nodes, in a forward pass."""
        if not thread.builds_graph and not torch.is_grad_enabled():
            self.claim_unnamed(thread)
        else:
            spot = thread.place or self._places.spot(thread, caller)
            self._claim(thread, (api, spot, None))

    @contextmanager
    def backward(self) -> Iterator[None]:
        thread = current.thread
        outer, thread.api = (thread.api, thread.place), None
        claims = thread.claims = thread.claims or _Claims()
        claims.differentiates = True
        claims.in_backward += 1
        try:
            yield
        finally:
            claims.in_backward -= 1
            thread.api, thread.place = outer

    def kernel(self, name: str) -> tuple[str, bool, Place]:
        """Return a kernel's API name, whether it runs backward, and its place.

        `name` is what it is called when it stands under no API.
        """
        thread = current.thread
        if thread.place_in_graph is not None:
            return f"{name}.{next(self.counters[name])}", *thread.place_in_graph()
        if (api := thread.api) is not None:
            if thread.place is None:
                thread.place = self._places.in_api(thread)
            return f"{api[0]}.{api[1]}", False, thread.place
        node = compat.current_node()
        if node is not None and (claim := self._plain_origin(thread, node)) and claim[0]:
            place = self._places.resolve(claim[1])
            self._claim(thread, (claim[0], place, compat.current_graph_task()), self._most_unseen)
            return f"{claim[0][0]}.{claim[0][1]}", True, place
        place, most = self._places.here(), self._most_unseen
        if node is None or place.recomputing:
            api = name, next(self.counters[name])
            self._claim(thread, (api, place, None), most)
            return f"{api[0]}.{api[1]}", False, place
        if claim := self._origin_of(thread, node._sequence_nr(), place.in_backward):
            api, place = claim[0], self._places.resolve(claim[1])
        self._claim(thread, (api, place, compat.current_graph_task()), most)
        name, number = api or (name, next(self.counters[name]))
        return f"{name}.{number}", True, place

    @property
    def _most_unseen(self) -> int:
        return _MAX_UNSEEN_NODES if self.sees_every_kernel else 1

    def _plain_origin(self, thread: ThreadState, node: Any) -> _Claim | None:
        """Without reading the stack, on a thread that called backward and is in no module."""
        knows_modules = thread.has_modes and not self._places.enclosing
        if knows_modules and thread.module is None and thread.claims and thread.claims.in_backward:
            return self._origin_of(thread, node._sequence_nr(), True)
        return None

    def _recomputing(self) -> bool:
        return torch.is_grad_enabled() or self._places.here().recomputing

    def _origin_of(self, thread: ThreadState, number: int, in_own_backward: bool) -> _Claim | None:
        """Return the call that made the node `number`. No label is better than a wrong one.

        A device's autograd thread runs the nodes of the job's thread, and some of its own. It makes
        those for a reentrant checkpoint or a second derivative, and numbers them from 0. And a
        thread that never calls backward, as under `DataParallel`, makes nodes for one that does.
        """
        mine: _Claims | None = thread.claims
        own = mine.find(number) if mine is not None and mine.owner is self else None
        others = [
            claim
            for claims in self._claims
            if claims is not mine
            and claims.has_modes
            and (not claims.differentiates or (claims.in_backward and not thread.has_modes))
            and (claim := claims.find(number))
        ]
        if own is not None and thread.has_modes:
            return None if others else own
        if own is not None and in_own_backward:
            return own
        if own is not None and own[2] not in (None, compat.current_graph_task()):
            return None if others else own
        return others[0] if len(others) == 1 else None

    def _claim(self, thread: ThreadState, claim: _Claim, most: int = _MAX_CLAIMS) -> None:
        first, end = thread.claimed, compat.next_node_number()
        if first == end:
            return
        thread.claimed, thread.builds_graph = end, True
        if (claims := thread.claims) is None:
            claims = thread.claims = _Claims()
        if claims.owner is not self:
            claims.owner, claims.firsts, claims.rest = self, [], []
            self._claims.append(claims)
        claims.is_recent, claims.has_modes = True, thread.has_modes
        if len(claims.firsts) > _MAX_CLAIMS:
            del claims.firsts[: _MAX_CLAIMS // 2], claims.rest[: _MAX_CLAIMS // 2]
        claims.rest.append((end, claim))
        claims.firsts.append(first if first > end - most else end - most)


class _Entry(NamedTuple):
    module: "weakref.ref[torch.nn.Module]"
    path: str
    full_name: str
    root: int


class Places:
    """A finder of the running code's `Place`, which learns each model as it meets it."""

    def __init__(self, enclosing: bool = True) -> None:
        """Without `enclosing`, a place's `modules` may be left empty, which is much quicker."""
        self.enclosing = enclosing
        # A pass inside which a thread's hooks went in. Its `module` may then be the outermost.
        self.joined_late: dict[ThreadState, int] = {}
        self._roots: set[int] = set()  # That were seen to be inside no other module in this step.
        self._entries: dict[int, _Entry] = {}
        self._strangers: set[type] = set()
        self._call = compat.module_call_code()
        self._backward = (torch.autograd.backward.__code__, torch.autograd.grad.__code__)
        self._libraries = (os.path.dirname(torch.__file__) + os.sep, AGENT_FOLDER + os.sep)
        self._file_names: dict[str, str] = {}
        self._outside_modules: tuple[ThreadState, int] | None = None
        self._resolved: dict[tuple[str, int, int], tuple[Place, _Spot]] = {}

    def begin_step(self) -> None:
        """Look again for modules that were added to the model."""
        self._strangers.clear()
        self._roots.clear()

    def paths_in(self, root: torch.nn.Module) -> dict[int, str]:
        """Return the path of each module of the model that `root` is part of, by its id."""
        self._learn(_owner_on_stack(root))
        return {key: entry.path for key, entry in self._entries.items()}

    def here(self) -> Place:
        if not self.enclosing and self._roots and (place := self._nearby()):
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

    def in_api(self, thread: ThreadState) -> Place:
        """The same, from the thread's innermost module where that is known."""
        if self.enclosing or not thread.has_modes or compat.current_node() is not None:
            return self.here()
        if thread.module is None and self._outside_modules != (thread, thread.loops):
            if not (place := self.here()).module:  # The hooks may have gone in inside one.
                self._outside_modules = thread, thread.loops
            return place
        return self.resolve(self.spot(thread, sys._getframe(3)))

    def spot(self, thread: ThreadState, frame: FrameType | None) -> _Spot:
        """Return what `resolve` needs, more quickly than `here`."""
        if self.joined_late and thread in self.joined_late:
            if self.joined_late[thread] == thread.passes:
                return self.here()
            del self.joined_late[thread]
        entry = self._entries.get(id(module := thread.module))
        if module is not None and (entry is None or entry.root not in self._roots):
            return self.here()
        file_names = self._file_names
        while frame is not None:
            code = frame.f_code
            if (name := file_names.get(code.co_filename)) is None:
                return self.here()
            if name:
                return entry.path if entry else "", code, frame.f_lasti
            frame = frame.f_back
        return entry.path if entry else "", None, 0

    def resolve(self, spot: _Spot) -> Place:
        if isinstance(spot, Place):
            return spot
        path, code, offset = spot
        if code is None:
            return Place(path)
        # By id, since hashing code is slow. The spot keeps it alive.
        if (known := self._resolved.get(key := (path, id(code), offset))) is None:
            if len(self._resolved) >= _MAX_RESOLVED:
                self._resolved.clear()
            line = next((line for start, end, line in code.co_lines() if start <= offset < end), 0)
            place = Place(path, f"{self._file_name(code.co_filename)}:{line}")
            known = self._resolved[key] = place, spot
        return known[0]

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
