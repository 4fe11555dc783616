"""msprobe's name for a PyTorch function: `Functional.linear`, `Tensor.__add__`, `Torch.cat`."""

import dis
from functools import cache, lru_cache
from types import BuiltinFunctionType, FrameType, FunctionType
from typing import Any

import torch

from probe_agent.pytorch import compat

_BINARY = {
    "add": "add", "sub": "sub", "mul": "mul", "div": "truediv", "matmul": "matmul", "pow": "pow",
    "remainder": "mod",
}  # fmt: skip
# PyTorch reports `a + b` as `Tensor.add`. Only the caller's instruction tells them apart.
_OPERATORS = {
    **{f"Tensor.{name}": f"Tensor.__{dunder}__" for name, dunder in _BINARY.items()},
    **{f"Tensor.{name}_": f"Tensor.__i{dunder}__" for name, dunder in _BINARY.items()},
    **{f"Tensor.{name}": f"Tensor.__{name}__" for name in ("lt", "le", "gt", "ge", "ne", "neg")},
}
OPERATOR_CODES = frozenset(
    code
    for name, code in dis.opmap.items()
    if name.startswith(("BINARY_", "INPLACE_", "UNARY_", "COMPARE_"))
)
_FUNCTIONS = (BuiltinFunctionType, FunctionType)
_PREFIXES = {"torch.nn.functional": "Functional", **compat.NATIVE_NAMESPACES}
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def api_name(function: Any, caller: FrameType | None) -> str:
    """Return the name, without a counter. `caller` is the frame that called the mode."""
    name, operator_name = plain_and_operator_names(function)
    if operator_name is not None:
        while caller and caller.f_code.co_name in ("handle_torch_function", "wrapped"):
            caller = caller.f_back
        if caller and caller.f_code.co_code[caller.f_lasti] in OPERATOR_CODES:
            return operator_name
    return name


def plain_and_operator_names(function: Any) -> tuple[str, str | None]:
    """Return its name, and the one that it has if the caller's instruction is an operator."""
    name = _name(function, getattr(function, "__name__", ""))
    return name, _OPERATORS.get(name)


@lru_cache(maxsize=4096)
def _name(function: Any, own_name: str) -> str:
    """Built-in functions that share their C code, like `mm` and `spmm`, differ only in name."""
    return _public_functions().get((function, own_name)) or _describe(function)


def namespaces() -> dict[str, object]:
    return {
        "Torch": torch,
        "Torch.linalg": torch.linalg,
        "Torch.special": torch.special,
        "Torch.fft": torch.fft,
        "Functional": torch.nn.functional,  # So `conv2d`, which is in both, is Functional.
    }


@cache
def _public_functions() -> dict[object, str]:
    names: dict[object, str] = {}
    for prefix, namespace in namespaces().items():
        for name, function in list(vars(namespace).items()):
            # `torch` also has stray names for its functions, such as a loop's variable.
            if isinstance(function, _FUNCTIONS) and (
                function.__name__ == name if namespace is torch else not name.startswith("_")
            ):
                recurrent = name.removesuffix("_cell") in _RECURRENT
                names[function, function.__name__] = f"{'VF' if recurrent else prefix}.{name}"
    return names


def _describe(function: Any) -> str:
    if isinstance(function, compat.OpOverload):
        function = function.overloadpacket
    if isinstance(function, compat.OpOverloadPacket):
        namespace, _, name = function._qualified_op_name.partition("::")
        return f"{'NPU' if namespace == 'npu' else 'Aten'}.{name}"
    name = getattr(function, "__name__", type(function).__name__)
    owner = getattr(function, "__qualname__", "").partition(".")[0]
    if name in ("__get__", "__set__"):  # A property, such as `mT`.
        return f"Tensor.{getattr(function.__self__, '__name__', name)}"
    if owner in ("Tensor", "TensorBase", "_TensorBase"):
        return "Tensor.__rtruediv__" if name == "__rdiv__" else f"Tensor.{name}"
    module = getattr(function, "__module__", None) or ""
    if module == "torch.distributed.distributed_c10d":
        return f"Distributed.{name}"
    if prefix := _PREFIXES.get(module):  # The job may have replaced it under its public name.
        # Such as `linalg_norm`, or `_max_pool2d`, to which the public function passes the call on.
        for bare in (name.removeprefix(f"{module.rpartition('._')[2]}_").lstrip("_"), name):
            if bare in vars(namespaces()[prefix]):
                return f"{prefix}.{bare}"
    return f"Torch.{name}"
