"""The wrappers that see MindSpore's calls.

Whatever happens in an observer, the job's call runs exactly once, and its exception passes through
unchanged. The job may keep a wrapper after it is removed, so all of them serve one `registry`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple, Protocol

import mindspore

from probe_agent.mindspore import runtime
from probe_agent.mindspore.hooks import catalog
from probe_agent.mindspore.hooks.catalog import Api
from probe_agent.online.gaps import is_model_work
from probe_agent.runtime.patches import Function, Patch, Patches

Cell = Any
# It is given a list that holds the result, or nothing if the call raised. It may change the result.
Leave = Callable[[list[Any]], None]
COMPILED = (
    "the job runs compiled graphs, whose kernels are not seen; "
    "to check them, run it in PyNative mode and without jit"
)
# MindSpore compiles these in any mode, so they are only counted as left out.
_ALWAYS_COMPILED = (
    "mindspore.nn.optim.",
    "mindspore.experimental.optim.",
    "mindspore.amp",
    "mindspore.nn.wrap.grad_reducer",
)
_IN_ANOTHER_THREAD = (
    "the job computes in another thread, whose calls are not seen; "
    "to check them, run the model in the thread that imported MindSpore or entered the Agent"
)


class ApiCall(NamedTuple):
    """A call of a function, a method or a primitive that is about to run."""

    api: Api
    function: Function  # It takes `args` and `kwargs`.
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    primitive: Any = None

    @property
    def label(self) -> str:
        """msprobe's name. A primitive's has the attribute under which a Cell keeps it."""
        if self.primitive is None:
            return self.api.name
        family, _, operator = self.api.name.partition(".")
        attribute = vars(self.primitive).get("instance_name") or operator.lower()
        return f"{family}.{attribute}.{operator}"

    @property
    def keywords(self) -> Mapping[str, Any]:
        """With a primitive's attributes, as its constructor was given them."""
        return {**catalog.attributes_of(self.primitive), **self.kwargs}


class Observer(Protocol):
    """What the wrappers report calls to. Each `enter` returns what to call afterwards."""

    def enter_api(self, call: ApiCall) -> Leave | None: ...
    def enter_cell(self, cell: Cell, args: Any, kwargs: Any) -> Leave | None: ...
    def enter_jit(self, name: str, args: Any, kwargs: Any) -> Leave | None:
        """`args` is None where the compiled function's own cannot be seen."""

    def backward(self) -> AbstractContextManager[None]: ...


class StepSigns(Protocol):
    """What the wrappers report forward passes and updates to."""

    awaits_forward: bool

    def before_cell(self, cell: Cell) -> None: ...
    def before_gradient(self) -> None: ...
    def after_update(self) -> None: ...
    def around_jit(self, function: Any, owner: Any) -> AbstractContextManager[None]: ...


class GradientListener(Protocol):
    """What hears of each gradient function's results, and of the loss scale. It never raises."""

    def note_scale(self, scale: Any, scales_loss: bool) -> None: ...
    def after_forward(self, outputs: Any) -> None: ...
    def after_backward(self, weights: Any, gradients: Any) -> None: ...


class HookRegistry:
    """The listeners that the wrappers serve, which decide which wrappers are installed.

    Only one thread's calls are seen. The others are mostly those of the data pipeline.
    """

    def __init__(self) -> None:
        self.observer: Observer | None = None
        self.steps: StepSigns | None = None
        self.gradients: GradientListener | None = None  # It needs `on_unseen` to be set.
        # It is called before a Cell, a jitted function or a gradient function.
        self.resume_hook: Callable[[], None] | None = None
        # It is told, on any thread, why some computing cannot be seen.
        self.on_unseen: Callable[[str], None] | None = None
        self.thread = get_ident()
        self.inside = False  # Of a call that is seen as a whole.
        self._compiling = 0
        self._apis = Patches(_api_patches)
        self._compilers = Patches(_compiler_patches)
        self._cells = Patches(lambda: [Patch(mindspore.nn.Cell, "__call__", _seeing_cell)])
        self._runs = Patches(_run_patches)
        self._gradients = Patches(_gradient_patches)
        self._updates = Patches(_update_patches)

    @property
    def sees(self) -> bool:
        return not self.inside and get_ident() == self.thread and not self._compiling

    def call_resume_hook(self) -> None:
        if self.resume_hook is not None:
            self.resume_hook()

    def note_unseen(self, reason: str) -> None:
        if self.on_unseen is not None:
            self.on_unseen(reason)

    def note_model_work(self) -> None:
        if get_ident() != self.thread:
            self.note_unseen(_IN_ANOTHER_THREAD)

    def note_call(self, api: Api) -> None:
        if get_ident() != self.thread and is_model_work(api.name):
            self.note_unseen(_IN_ANOTHER_THREAD)

    def refresh(self, renew: bool = False) -> None:
        """Install the wrappers that `observer`, `steps`, `resume_hook` and `on_unseen` need."""
        observed = self.observer is not None and not self._compiling
        counted = self.steps is not None and not self._compiling
        awaited = counted and self.steps is not None and self.steps.awaits_forward
        resumable = self.resume_hook is not None and not self._compiling
        watched = self.on_unseen is not None and not self._compiling
        self._compilers.set(any((self.observer, self.steps, self.resume_hook, self.on_unseen)))
        self._apis.set(observed, renew)
        self._cells.set(observed or awaited or resumable or watched)
        self._runs.set(observed or counted or resumable or watched)
        self._gradients.set(observed or watched)
        self._updates.set(counted or (watched and self.gradients is not None))

    def set_compiling(self, compiling: bool) -> None:
        """Take the wrappers out for the compiler, which knows some functions by their identity."""
        self._compiling += 1 if compiling else -1
        self.refresh()

    @contextmanager
    def unseen(self) -> Iterator[None]:
        inside, self.inside = self.inside, True
        try:
            yield
        finally:
            self.inside = inside


def _between(leave: Leave | None, function: Function, args: Any, kwargs: Any) -> Any:
    if leave is None:
        return function(*args, **kwargs)
    returned: list[Any] = []
    try:
        returned.append(function(*args, **kwargs))
    finally:
        leave(returned)
    return returned[0]


def _observed(observer: Observer, call: ApiCall) -> Any:
    registry.inside = True
    try:
        return _between(observer.enter_api(call), call.function, call.args, call.kwargs)
    finally:
        registry.inside = False


def _seeing_api(api: Api, original: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if (observer := registry.observer) is None or not registry.sees:
            registry.note_call(api)
            return original(*args, **kwargs)
        return _observed(observer, ApiCall(api, original, args, kwargs))

    return call


def _seeing_primitive(original: Function) -> Function:
    def call(primitive: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (observer := registry.observer) is None or not registry.sees:
            if get_ident() != registry.thread:
                registry.note_call(catalog.primitive_of(primitive))
            return original(primitive, *args, **kwargs)
        api, bound = catalog.primitive_of(primitive), partial(original, primitive)
        return _observed(observer, ApiCall(api, bound, args, kwargs, primitive))

    return call


def _seeing_cell(original: Function) -> Function:
    def call(cell: Cell, /, *args: Any, **kwargs: Any) -> Any:
        leave = None
        if get_ident() != registry.thread and vars(cell).get("_params"):
            registry.note_model_work()
        if registry.sees:
            registry.call_resume_hook()
            if registry.steps is not None:
                registry.steps.before_cell(cell)
            if registry.observer is not None:
                leave = registry.observer.enter_cell(cell, args, kwargs)
        return _between(leave, original, (cell, *args), kwargs)

    return call


def _seeing_jit(original: Function) -> Function:
    """Wrap a jitted function's executor, or in graph mode a Cell's `compile_and_run`."""

    def call(runner: Any, /, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            leave = None
            if registry.observer is not None:
                own = args[1:] if owner is not None and owner is not runner else args
                leave = registry.observer.enter_jit(_jit_name(function, owner), own, kwargs)
            with registry.unseen():
                return _between(leave, original, (runner, *args), kwargs)

        registry.note_model_work()
        if not registry.sees:
            return original(runner, *args, **kwargs)
        registry.call_resume_hook()
        is_cell = isinstance(runner, mindspore.nn.Cell)
        function, owner = (runner.construct, runner) if is_cell else (runner.fn, runner.obj)
        if not str(getattr(function, "__module__", "")).startswith(_ALWAYS_COMPILED):
            registry.note_unseen(COMPILED)
        if registry.steps is None:
            return run()
        with registry.steps.around_jit(function, owner):
            return run()

    return call


def _jit_name(function: Any, owner: Any) -> str:
    name = str(getattr(function, "__name__", "JitFunction"))
    return type(owner).__name__ if name == "construct" and owner is not None else name


def _seeing_forward(original: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        registry.note_model_work()
        if registry.sees:
            registry.call_resume_hook()
            if registry.steps is not None:
                registry.steps.before_gradient()
        return original(*args, **kwargs)

    return call


def _seeing_backward(original: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not registry.sees:
            return original(*args, **kwargs)
        listener, registry.gradients = registry.gradients, None  # A recomputation has its own.
        try:
            with registry.observer.backward() if registry.observer else nullcontext():
                gradients = original(*args, **kwargs)
        finally:
            registry.gradients = listener
        if listener is not None:
            listener.after_backward(args[3:4], gradients)
        return gradients

    return call


def _seeing_outputs(original: Function) -> Function:
    def end_graph(*args: Any, **kwargs: Any) -> Any:
        if registry.gradients is not None and registry.sees:
            registry.gradients.after_forward(args[2:3])
        return original(*args, **kwargs)

    return end_graph


def _seeing_scale(original: Function) -> Function:
    def scale(scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if registry.gradients is not None and registry.sees:
            registry.gradients.note_scale(scaler.scale_value, scales_loss=True)
        return original(scaler, *args, **kwargs)

    return scale


def _seeing_update(heir: type | None, original: Function) -> Function:
    """Wrap an update. `heir` inherits `Cell.__call__`, whose own wrapper comes and goes."""

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        function: Function = partial(original, self)
        if heir is not None:
            function = super(heir, self).__call__  # type: ignore[arg-type]
        if registry.gradients is not None and heir is mindspore.nn.TrainOneStepWithLossScaleCell:
            registry.gradients.note_scale(self.scale_sense, scales_loss=False)
        result = function(*args, **kwargs)
        if registry.steps is not None and registry.sees:
            registry.steps.after_update()
        return result

    return call


def _standing_aside(original: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        registry.set_compiling(True)
        try:
            return original(*args, **kwargs)
        finally:
            registry.set_compiling(False)

    return call


def _entering_bytecode(original: Function) -> Function:
    def call(context: Any) -> Any:
        registry.note_model_work()
        if registry.sees:
            registry.call_resume_hook()
            registry.note_unseen(COMPILED)
        if registry.observer is not None and registry.sees:
            registry.observer.enter_jit(_jit_name(context.fn, None), None, {})
        registry.set_compiling(True)
        return original(context)

    return call


def _leaving_bytecode(original: Function) -> Function:
    def call(context: Any, kind: Any, error: Any, traceback: Any) -> Any:
        result = original(context, kind, error, traceback)
        registry.set_compiling(False)
        return result

    return call


def _api_patches() -> Iterator[Patch]:
    for owner, attribute, api in (*catalog.functions(), *catalog.methods()):
        yield Patch(owner, attribute, partial(_seeing_api, api))
    for cls in catalog.primitive_classes():
        yield Patch(cls, "__call__", _seeing_primitive)


def _compiler_patches() -> Iterator[Patch]:
    for executor in (runtime.graphs.JitExecutor_, runtime.graphs.GraphExecutor_):
        yield Patch(executor, "compile", _standing_aside)
    yield Patch(runtime.bytecode.PIJitCaptureContext, "__enter__", _entering_bytecode)
    yield Patch(runtime.bytecode.PIJitCaptureContext, "__exit__", _leaving_bytecode)


def _run_patches() -> Iterator[Patch]:
    yield Patch(runtime.graphs._JitExecutor, "__call__", _seeing_jit)
    yield Patch(mindspore.nn.Cell, "compile_and_run", _seeing_jit)
    yield Patch(type(runtime.executor), "new_graph", _seeing_forward)


def _gradient_patches() -> Iterator[Patch]:
    yield Patch(type(runtime.executor), "end_graph", _seeing_outputs)
    for name in ("grad", "grad_aux"):
        yield Patch(type(runtime.executor), name, _seeing_backward)


def optimizer_classes() -> tuple[type, ...]:
    return mindspore.nn.Optimizer, mindspore.experimental.optim.Optimizer


def _update_patches() -> Iterator[Patch]:
    """Patch the optimizers, and the loss scalers: an update that they skip still ends the step."""
    for cls in (*optimizer_classes(), mindspore.nn.TrainOneStepWithLossScaleCell):
        yield Patch(cls, "__call__", partial(_seeing_update, cls))
    for cls in (mindspore.amp.DynamicLossScaler, mindspore.amp.StaticLossScaler):
        yield Patch(cls, "adjust", partial(_seeing_update, None))
        yield Patch(cls, "scale", _seeing_scale)


registry = HookRegistry()
