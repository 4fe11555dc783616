"""All that the agent uses of PyTorch's private API, and how that differs from release 2.1 on.

What the hooks call is bound to a plain name here, once. A wrapper would cost each call a Python
frame, which Dynamo might also compile.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import _decomp, _ops
from torch.utils import _device, _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.data import dataloader

_C: Any = torch._C

# Operators and the dispatcher.
OpOverload = _ops.OpOverload
OpOverloadPacket = _ops.OpOverloadPacket
DispatchKey = _C.DispatchKey
DispatchKeySet = _C.DispatchKeySet
ExcludeDispatchKeyGuard = _C._ExcludeDispatchKeyGuard
RestorePythonTLSSnapshot = _C._RestorePythonTLSSnapshot
all_operator_names = _C._dispatch_get_all_op_names
schemas_for_operator = _C._jit_get_schemas_for_operator
decomposition_table = _decomp.decomposition_table
has_kernel = _C._dispatch_has_kernel
has_kernel_for_key = _C._dispatch_has_kernel_for_dispatch_key
dispatch_table = _C._dispatch_dump_table
dispatch_keys = _C._dispatch_keys
key_name = _C._dispatch_key_name
parse_key = _C._dispatch_key_parse
is_key_in_alias = _C._dispatch_is_included_in_alias
all_keys = _C._dispatch_keyset_full
keys_after = _C._dispatch_keyset_full_after
is_key_included = _C._dispatch_tls_is_dispatch_key_included
set_key_included = _C._dispatch_tls_set_dispatch_key_included
# Each puts back the whole set of dispatch keys that it found. The last, inside which every function
# of `torch.compile` runs, also imposes a set. Older releases lack some.
KEY_GUARDS = [
    (getattr(_C, guard), method)
    for guard, method in (
        ("_InferenceMode", "__exit__"),
        ("_IncludeDispatchKeyGuard", "__exit__"),
        ("_EnablePreDispatch", "__exit__"),
        ("_PreserveDispatchKeyGuard", "__exit__"),
        ("_ForceDispatchKeyGuard", "__exit__"),
        ("_ForceDispatchKeyGuard", "__enter__"),
    )
    if hasattr(_C, guard)
]
_KEYS_BESIDE_KERNELS = ("Autograd", "Autocast", "Meta", "ADInplace", "Func", "BackendSelect")
# The `__module__` of native functions, and the public namespace that has them.
NATIVE_NAMESPACES = {
    "torch._C._nn": "Functional",
    "torch._C._linalg": "Torch.linalg",
    "torch._C._special": "Torch.special",
    "torch._C._fft": "Torch.fft",
}

# Modes. Each stack comes as its length, its item at an index, push and pop.
DeviceContext = _device.DeviceContext
DisableTorchFunction = _C.DisableTorchFunction
DisableDispatch = _C._DisableTorchDispatch
disable_dispatch_modes = _python_dispatch._disable_current_modes
FUNCTION_STACK = (
    _C._len_torch_function_stack,
    _C._get_function_stack_at,
    _C._push_on_torch_function_stack,
    _C._pop_torch_function_stack,
)
DISPATCH_STACK = (
    _C._len_torch_dispatch_stack,
    _C._get_dispatch_stack_at,
    _C._push_on_torch_dispatch_stack,
    _python_dispatch._pop_mode,
)

# Autograd and autocast.
current_node: Callable[[], Any] = _C._current_autograd_node
current_graph_task: Callable[[], int] = _C._current_graph_task_id  # -1 outside backward.
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
in_functorch_transform: Callable[[], bool] = _C._are_functorch_transforms_active
is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
DisableAutocast = _C._DisableAutocast
# In `torch.autograd`. `backward` and `grad` call it with their outputs, and then start the engine.
BEFORE_BACKWARD = "_make_grads"

# Tensors, devices and data.
Device = _C.device  # torch_npu may replace `torch.device`.
foreach_norm: Callable[[Any], Any] = torch._foreach_norm
has_storage: Callable[[torch.Tensor], bool] = _C._has_storage
plugin_backend_name: Callable[[], str] = _C._get_privateuse1_backend_name
HAS_XPU: bool = getattr(_C, "_has_xpu", False)
MODULE_CALL = "_call_impl"  # The method of `Module` that runs its hooks and `forward`.
DataLoaderIterator = dataloader._BaseDataLoaderIter
REBUILD_TENSOR = ("torch._utils", "_rebuild_tensor_v2")  # What a .pt file calls.

# Compilers. Those that are named by a string are there only once the job has imported them.
is_compiling: Callable[[], bool] = getattr(
    torch.compiler, "is_dynamo_compiling", torch._utils.is_compiling
)
disable_dynamo = vars(torch)["_disable_dynamo"]
# Whether PyTorch keeps Dynamo out of what a dispatch mode calls.
MODES_SKIP_DYNAMO = hasattr(TorchDispatchMode, "_should_skip_dynamo")
tracing_state = _C._get_tracing_state
last_script_graph = _C._last_executed_optimized_graph
SCRIPT_TYPES = (_C.ScriptFunction, _C.ScriptMethod)
INDUCTOR_GRAPHS = "torch._inductor.output_code"
AOT_INDUCTOR = "torch._C._aoti"
DYNAMO = "torch._dynamo"
INDUCTOR_PACKAGES = ("torch._inductor.", "torch_npu._inductor.")
WAIT_IN_GENERATED_CODE = "torch.ops._c10d_functional.wait_tensor"

_skipped_modules: set[str] = set()


def loaded(module: str, name: str) -> Any:
    """Return a module's attribute or None, without the import that a lazy `getattr` does."""
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def module_call_code() -> CodeType:
    """Return the code of the frame that runs a module, whose `self` is that module."""
    return torch.nn.Module._call_impl.__code__


def has_python_kernel(name: str) -> bool:
    """Return whether an operator such as `vllm::gemm` computes by a function of Python's."""
    prefix = f"{name.replace('::', '/')}/"
    keys = {entry[len(prefix) :] for entry in [*torch.library._impls] if entry.startswith(prefix)}
    return any(not key.startswith(_KEYS_BESIDE_KERNELS) for key in keys)


def is_stock_module_call(call: Callable[..., Any]) -> bool:
    """Return whether it only calls a module's `_compiled_call_impl`, or else its `_call_impl`."""
    is_theirs = call is getattr(torch.nn.Module, "_wrapped_call_impl", None)
    names = getattr(getattr(call, "__code__", None), "co_names", ())
    return is_theirs and names == ("_compiled_call_impl", "_call_impl")


def checkpoint_frame() -> Any:
    """Return the class that a non-reentrant checkpoint makes, from its function to recompute."""
    from torch.utils import checkpoint

    return getattr(checkpoint, "_CheckpointFrame", None)


def has_made_an_optimizer() -> bool:
    """Return whether this process has. The first of each class wraps that class's `step`."""
    return any(hasattr(vars(cls).get("step"), "hooked") for cls in family(torch.optim.Optimizer))


def family(cls: Any) -> Iterator[Any]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from family(subclass)


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """Return the dtype of the autocast that is on for such a device, if one is."""
    if hasattr(torch, "get_autocast_dtype"):
        available = torch.amp.autocast_mode.is_autocast_available(device_type)
        enabled = available and torch.is_autocast_enabled(device_type)
        return torch.get_autocast_dtype(device_type) if enabled else None
    if device_type == "cpu":  # Before torch 2.4, each device had functions of its own.
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    if device_type == "cuda":
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
    module: Any = getattr(torch, device_type, torch)
    enabled = hasattr(module, "get_autocast_dtype") and module.is_autocast_enabled()
    return module.get_autocast_dtype() if enabled else None


def after_backward(callback: Callable[[], None]) -> None:
    """Have `callback` called when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def storage_behind(reference: Any) -> Any:
    """Return the storage of a `StorageWeakRef`, or None if it has been freed."""
    return torch.UntypedStorage._new_with_weak_ptr(reference.cdata)


def borrowed_storage(address: int, device: torch.device, size: int) -> Any:
    """Return a storage of that memory, which does not own it."""
    return _C._construct_storage_from_data_pointer(address, device, size)


def parse_schema(text: str) -> Any:
    return _C.parse_schema(text)


def schemas_of(operator: str) -> list[Any]:
    return list(_C._jit_get_schemas_for_operator(operator))


def saved_tensor_hooks() -> Any:
    """Return the pack and unpack hooks that are in force. Older releases do not tell."""
    top = getattr(_C._autograd, "_top_saved_tensors_default_hooks", None)
    return top(True) if top else None


@contextmanager
def hidden() -> Iterator[None]:
    """Hide the block's calls from every mode and subclass."""
    with DisableTorchFunction(), DisableDispatch():
        yield


def has_python_dispatch(tensor: torch.Tensor) -> bool:
    return bool(dispatch_keys(tensor).has(DispatchKey.Python))


def has_foreach_norm(device_type: str) -> bool:
    """Without a kernel of its own, an older torch_npu would compute it on the host, and wait."""
    key = "CUDA" if device_type == "cuda" else "PrivateUse1"
    return bool(has_kernel_for_key("aten::_foreach_norm.Scalar", key))


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a DTensor, and any other tensor as it is."""
    return (
        getattr(tensor, "_local_tensor", tensor) if type(tensor).__name__ == "DTensor" else tensor
    )


def unsharded(module: torch.nn.Module) -> list[tuple[torch.nn.Module, str, torch.Tensor]]:
    """Return the parameters that FSDP gathers for this module, each with its module and name."""
    if (flat := getattr(vars(module).get("_handle"), "flat_param", None)) is not None:
        return [(module, "_flat_param", flat)]
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = type(module)._get_fsdp_state(module)  # type: ignore[attr-defined]
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [
        (each._module_info.module, each._module_info.param_name, each._unsharded_param)
        for group in groups
        for each in getattr(group, "fsdp_params", ())
        if hasattr(each, "_unsharded_param")
    ]


def constant_factor(product: torch.Tensor) -> torch.Tensor | None:
    """Return the constant factor in the last product that led to this tensor, if any."""
    node: Any = product.grad_fn
    while type(node).__name__ in ("DivBackward0", "ToCopyBackward0") and node.next_functions[0][0]:
        node = node.next_functions[0][0]
    if type(node).__name__ != "MulBackward0":
        return None
    for name, (source, _) in zip(("self", "other"), node.next_functions, strict=True):
        # Unpacking would run a hook of the job's.
        if source is None and not getattr(getattr(node, f"_raw_saved_{name}"), "unpack_hook", None):
            try:
                factor: torch.Tensor | None = getattr(node, f"_saved_{name}")
            except RuntimeError:  # It was freed or overwritten, as backward is about to say.
                return None
            return factor
    return None


def gradient_scalers() -> Iterator[type]:
    return family(getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler)


def compiles_backward() -> bool:
    return bool(loaded("torch._dynamo.compiled_autograd", "compiled_autograd_enabled"))


def has_compiled_a_backward() -> bool:
    return "captures" in (loaded("torch._dynamo.utils", "counters") or {}).get(
        "compiled_autograd", ()
    )


def storage_type_name(dtype: torch.dtype) -> str | None:
    name: str | None = torch.storage._dtype_to_storage_type_map().get(dtype)
    return name


def cuda_device_count() -> int:
    """Return the count without starting CUDA. It is negative if NVML cannot tell."""
    return torch.cuda._device_count_nvml()


def is_default_device(mode: DeviceContext) -> bool:
    default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return mode is default or mode.device is _device.CURRENT_DEVICE


def default_device_is_lowest() -> bool:
    """Return whether a default device is taken from the bottom of the stack, as in newer releases.

    Older ones take it from the top, as `with torch.device(...)` does, which never enters the mode.
    """
    return "_len_torch_function_stack" in inspect.unwrap(DeviceContext.__exit__).__code__.co_names


def compiled_functions() -> int:
    """Return how many functions `torch.compile` has compiled in this process."""
    return len(getattr(loaded("torch._dynamo.convert_frame", "input_codes"), "seen", ()))


def dynamo_backends() -> list[Any]:
    known = loaded("torch._dynamo.eval_frame", "cached_backends") or {}
    latest = loaded("torch._dynamo.eval_frame", "most_recent_backend")
    return [backend for backend in (*known.values(), latest) if backend]


def dynamo_globals() -> list[Any]:
    """Return what Dynamo has put among the job's globals, each with its `scope` and `name`."""
    manager = getattr(loaded("torch._dynamo.utils", "CleanupManager"), "instance", None)
    return [hook for hooks in list(getattr(manager, "values", {}).values()) for hook in hooks]


def modeless_guard_builder() -> Any:
    """Return the class that makes a graph's guards, if it sets modes aside as in older releases."""
    if hasattr(TorchDispatchMode, "ignore_compile_internals"):
        return None
    return loaded("torch._dynamo.guards", "CheckFunctionManager")


def change_module_call(change: Callable[[], None]) -> None:
    """Run `change`, which replaces `Module.__call__`, and have Dynamo take that for the original.

    Dynamo goes straight to `forward`, with fewer guards, if `__call__` is the one it knows.
    """
    before = torch.nn.Module.__call__
    change()
    dynamo = getattr(sys.modules.get("torch._dynamo.variables.nn_module"), "__dict__", {})
    if dynamo.get("unpatched_nn_module_call") is before:
        dynamo["unpatched_nn_module_call"] = torch.nn.Module.__call__


def in_compiler() -> bool:
    """Whether this thread is compiling or exporting, which runs the job's code on fake tensors."""
    guards: Any = sys.modules.get("torch._guards")
    return guards is not None and getattr(guards._TLS, "tracing_context", None) is not None


def in_compiled_function() -> bool:
    """Whether the caller is part of a compiled function, where that falls back to Python."""
    if "torch._dynamo" not in sys.modules:
        return False
    frames = _C._dynamo.eval_frame
    if hasattr(frames, "get_eval_frame_callback"):
        return frames.get_eval_frame_callback() is not None
    frames.set_eval_frame(callback := frames.set_eval_frame(None))
    return callback is not None


def skip_our_frames() -> None:
    """Keep Dynamo from compiling the agent's functions. Call this before a hook goes in.

    Where a compiled function falls back to Python, Dynamo compiles each function that is called,
    hooks included, and the job's call inside them. A skipped function can still be inlined, and
    the job's functions that it calls are compiled as they would be without it.
    """
    for name in [*sys.modules]:
        if name.startswith(("probe_agent.", "probe_proto.")) and name not in _skipped_modules:
            _skipped_modules.add(name)
            for code in _codes_in(vars(sys.modules[name]), name):
                _skip(code)


def _codes_in(namespace: Any, module: str) -> Iterator[CodeType]:
    for value in list(namespace.values()):
        if isinstance(value, type):
            if value.__module__ == module:
                yield from _codes_in(vars(value), module)
            continue
        if isinstance(value, property):
            value = value.fget
        while callable(value) or isinstance(value, classmethod):
            if isinstance(value, FunctionType) and value.__globals__.get("__name__") == module:
                yield from _with_inner(value.__code__)
            value = getattr(value, "__wrapped__", None)


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _skip(code: CodeType) -> None:
    frames = _C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        action = frames._FrameAction
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(action.SKIP, action.DEFAULT))
    else:
        frames.skip_code(code)
