"""All that the check of compiled graphs uses of PyTorch's private API.

The compiler's modules are there only once the job has imported them, so nothing is imported early.
"""

import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import torch

from probe_agent.pytorch import compat
from probe_agent.runtime.job_errors import pass_on_if_the_jobs
from probe_agent.runtime.patches import Function, Patch
from probe_proto.torch_graph import place_of

GRAPH_PREFIX = "__compiled_fn"  # Of the global under which Dynamo keeps a backend's result.
# The operators that only run their first argument, a graph, on the other tensors.
WRAPPERS = ("tag_activation_checkpoint", "wrap_activation_checkpoint", "wrap")
NESTED_REGION, BRANCH = "invoke_subgraph", "cond"
CUSTOM_FUNCTION = "autograd_function_apply"
# They run a graph's operators one by one, through the dispatcher.
_EAGER_BACKENDS = ("eager", "aot_eager")
_HOOKS = "enter_exit_hooks"
_NOTES = "npu_probe_notes"
_CLOSURE_DEPTH = 4
# Any other keeps a state, which a trace would change.
_PLACEMENTS = ("Replicate", "Shard", "_StridedShard", "Partial")

Wrap = Callable[[Function], Function]


def watch_dynamo(
    around_function: Callable[[], Callable[[], None]],
    describe: Callable[[Any, str, str], object],
    wrap_graph: Callable[[Any, Function], Function],
) -> None:
    """Hook Dynamo for the life of the process, unless it is a release that works otherwise.

    `around_function` is called before each compiled function, and its result afterwards. `describe`
    gets each graph before its backend does, with its number and the backend's name. Its result
    goes to `wrap_graph`, with what the backend has made.
    """

    def hooks(context: object) -> list[Any]:
        if around_function not in (listed := vars(context)[_HOOKS]):
            listed.append(around_function)
        return listed  # type: ignore[no-any-return]

    def compiling(original: Function) -> Function:
        def call_user_compiler(output: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
            if not output.export:
                number = getattr(output, "dynamo_compile_id", None)
                backend = backend_name(output.compiler_fn)
                vars(output)[_NOTES] = describe(graph, getattr(number, "frame_id", ""), backend)
            return original(output, graph, *args, **kwargs)

        return call_user_compiler

    def installing(original: Function) -> Function:
        def install_global_unsafe(output: Any, name: str, value: Any) -> Any:
            if name.startswith(GRAPH_PREFIX) and (described := vars(output).pop(_NOTES, None)):
                value = wrap_graph(described, value)
            return original(output, name, value)

        return install_global_unsafe

    # A property also reaches the functions that were decorated earlier.
    context = compat.loaded(f"{compat.DYNAMO}.eval_frame", "_TorchDynamoContext")
    if context is not None:
        setattr(context, _HOOKS, property(hooks, lambda c, new: vars(c).update({_HOOKS: new})))
    if hasattr(output := compat.loaded(f"{compat.DYNAMO}.output_graph", "OutputGraph"), "__dict__"):
        Patch(output, "call_user_compiler", compiling).apply()
        Patch(output, "install_global_unsafe", installing).apply()


def watch_inductor(wrap_call: Wrap) -> None:
    """Wrap the call of Inductor's graphs for the life of the process, and keep their `notes`."""

    def noting(original: Function) -> Function:
        def make(graph: Any, /, *args: Any, **kwargs: Any) -> None:
            original(graph, *args, **kwargs)
            try:
                vars(graph)[_NOTES] = _origins(args[1]), _modules(args[2])
            except Exception as error:  # The generated code alone tells nearly as much.
                pass_on_if_the_jobs(error)

        return make

    if (graph := compat.loaded(compat.INDUCTOR_GRAPHS, "CompiledFxGraph")) is not None:
        Patch(graph, "__init__", noting).apply()
        Patch(graph, "__call__", wrap_call).apply()


def notes(graph: Any) -> tuple[dict[str, str], dict[str, str]]:
    """Return the node that each buffer holds, and each node's module.

    They are cached with the graph, so one that was compiled without the agent has none.
    """
    found: tuple[dict[str, str], dict[str, str]] = vars(graph).get(_NOTES, ({}, {}))
    return found


def _origins(lowering: Any) -> dict[str, str]:
    """A buffer that is changed later has the last of its nodes, and so is left out."""
    nodes = {b.get_name(): getattr(b, "origin_node", None) for b in lowering.buffers}
    return {b: node.name for b, node in nodes.items() if node and b not in lowering.mutated_buffers}


def _modules(module: Any) -> dict[str, str]:
    return {node.name: path for node in module.graph.nodes if (path := place_of(node)[0])}


def texts(graph: Any) -> tuple[str, str]:
    """Return an Inductor graph's nodes as they were lowered, and the code that runs its kernels."""
    return graph.inductor_post_grad_graph_str, graph.source_code


def is_backward(graph: Any) -> bool:
    return bool(getattr(graph, "fx_kwargs", {}).get("is_backward"))


def generated_globals(graph: Any) -> dict[str, Any]:
    """Return those of the generated code. A module with constants is loaded anew for each graph."""
    for function in _inside(graph.current_callable, _CLOSURE_DEPTH):
        if graph.cache_key in (found := function.__globals__).get("__file__", ""):
            return found  # type: ignore[no-any-return]
    raise LookupError("its generated code is not called from Python")


def _inside(function: Any, depth: int) -> Iterator[Any]:
    if hasattr(function := getattr(function, "__func__", function), "__globals__"):
        yield function
        for cell in function.__closure__ or () if depth else ():
            with suppress(ValueError):  # An empty cell.
                yield from _inside(cell.cell_contents, depth - 1)


def backend_name(backend: Any) -> str:
    backend = getattr(getattr(backend, "__self__", None), "backend_compile_fn", backend)  # DDP's.
    names = (getattr(backend, key, "") for key in ("compiler_name", "_compiler_name", "__name__"))
    return str(next(filter(None, names), ""))


def hides_kernels(run: Any, backend: str | None) -> bool:
    """Whether a backend's result may run kernels past the dispatcher. None is any of the job's."""
    inner = inspect.unwrap(getattr(run, "_torchdynamo_orig_callable", run))
    if isinstance(getattr(inner, "__self__", inner), torch.fx.GraphModule):
        return False
    names = [*map(backend_name, compat.dynamo_backends())] if backend is None else [backend]
    return not names or not all(name.startswith(_EAGER_BACKENDS) for name in names)


def without_dynamo(function: Function) -> Function:
    disabled: Function = compat.loaded(compat.DYNAMO, "disable")(function)
    return disabled


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def find_operator(name: str) -> Any:
    """Return the overload of a name such as `aten.mm.default`, or None."""
    with suppress(AttributeError, RuntimeError):
        if isinstance(found := reduce(getattr, name.split("."), torch.ops), compat.OpOverload):
            return found
    return None


def fake_mode() -> Any:
    """Return a mode under which no kernel runs."""
    return torch._subclasses.FakeTensorMode(
        allow_fallback_kernels=False, allow_non_fake_inputs=True
    )


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def storage_of(fake: torch.Tensor) -> int:
    return int(fake.untyped_storage()._cdata)


def forget_constants(tensors: Sequence[torch.Tensor]) -> None:
    """The mode would really run an operator if it knew all its operands, even a collective."""
    for tensor in filter(is_fake, tensors):
        vars(tensor)["constant"] = None


def sharding_of(tensor: torch.Tensor) -> Hashable:
    """Return all that a DTensor is beside this rank's part, and None for another tensor."""
    return None if compat.local_tensor(tensor) is tensor else (type(tensor), _spec(tensor))


def placements_of(tensor: torch.Tensor) -> Hashable:
    return sharding_of(tensor) and _spec(tensor).placements


def can_be_traced(tensor: torch.Tensor) -> bool:
    """Whether a tensor of the job's is no DTensor, or one whose placements keep no state."""
    placements: Any = placements_of(tensor)
    return all(type(placement).__name__ in _PLACEMENTS for placement in placements or ())


def has_values(tensor: torch.Tensor) -> bool:
    """Whether it has memory. FSDP frees that of its weights, and leaves their shapes."""
    return compat.has_storage(tensor) and tensor.untyped_storage().nbytes() > 0


def is_mesh(value: object) -> bool:
    return type(value).__name__ in ("DeviceMesh", "ProcessGroup", *_PLACEMENTS)


def sharded(local: torch.Tensor, sharding: Any) -> torch.Tensor:
    return sharding[0](local, sharding[1], requires_grad=False) if sharding else local


def as_gradient_of(output: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
    """Place it as a compiled backward expects: like the output, but no longer as a partial sum."""
    if not sharding_of(output):
        return local
    spec, whole = _spec(output), compat.loaded("torch.distributed.tensor", "Replicate")()
    placements = tuple(whole if each.is_partial() else each for each in spec.placements)
    meta = spec.tensor_meta._replace(stride=torch.empty(output.shape, device="meta").stride())
    return sharded(local, (type(output), type(spec)(spec.mesh, placements, meta)))


def _spec(tensor: Any) -> Any:
    return tensor._spec


def saved_for_backward(node: Any) -> list[tuple[str, torch.Tensor]]:
    """Return what an AOTAutograd node has saved, each with the operator that the job called for it.

    Nothing is unpacked, since that would run a hook of the job's.
    """
    info = getattr(getattr(node, "_forward_cls", None), "_lazy_backward_info", None)
    if (module := getattr(info, "bw_module", None)) is None:
        return []
    inputs = [each.meta for each in module.graph.nodes if each.op == "placeholder"]
    inputs = [meta for meta in inputs if isinstance(meta.get("val"), torch.Tensor)]
    return [
        (str(meta.get("original_aten")), saved.data)
        for meta, saved in zip(inputs, node._raw_saved_tensors, strict=False)
        if getattr(saved, "unpack_hook", True) is None
        and getattr(saved.data, "dtype", None) == meta["val"].dtype
    ]


def autocasts_backward() -> bool:
    """Whether AOTAutograd compiles a backward under its forward's autocast, as by default."""
    config = compat.loaded("torch._functorch", "config")
    return getattr(config, "backward_pass_autocast", None) != "off"


def derives_float32() -> bool:
    """Whether one of PyTorch's own nodes is running, whose forward gave float32."""
    node = compat.current_node()
    given = () if is_custom_node(node) else getattr(node, "_input_metadata", ())
    return bool(given) and all(each.dtype is torch.float32 for each in given)


def is_custom_node(node: object) -> bool:
    """Whether autograd's node is that of a `Function`, as a compiled backward is."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def gradients_of(
    outputs: Sequence[torch.Tensor],
    incoming: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
) -> Sequence[torch.Tensor | None]:
    """`torch.autograd.grad` on this thread, past whatever has wrapped that."""
    with torch.autograd.set_multithreading_enabled(False):
        engine: Any = torch.autograd.Variable._execution_engine
        found: Sequence[torch.Tensor | None] = engine.run_backward(
            tuple(outputs), tuple(incoming), False, False, tuple(inputs), True, False
        )
    return found
