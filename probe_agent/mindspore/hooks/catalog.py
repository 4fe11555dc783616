"""MindSpore's APIs: where each is found, its name in msprobe, and what kind of work it does."""

import inspect
import re
import sys
from collections.abc import Iterator
from functools import cache
from types import FunctionType, MethodDescriptorType
from typing import Any, NamedTuple

import mindspore

from probe_agent.dump.function_traits import Kind, Risk, writes_first_argument

PRIMITIVE = "Primitive"
# Where one function has several names, a built-in layer's use of it gets the first.
_NAMESPACES = {
    "mint.nn.functional": "MintFunctional.",
    "mint": "Mint.",
    "mint.linalg": "Mint.linalg_",
    "mint.special": "Mint.special_",
    "ops": "Functional.",
    "mint.distributed": "Distributed.",
    "communication.comm_func": "Distributed.",
}
_LAYERS = ("mindspore.nn.layer.", "mindspore.nn.loss.", "mindspore.mint.nn")
# Decorators, transforms of functions, and helpers that a namespace happens to import.
_NOT_APIS = re.compile(
    r"\w*register\w*|constexpr|(ms_)?kernel|add_flags|get_\w+|jit\w*|(value_and_)?grad|jac(fwd|rev)"
    r"|jvp|vjp|vmap|jet|derivative|linearize|deprecated|print_|tensordump|\w*_group|\w*_object\w*"
    r"|is_(available|initialized)|set_\w+|barrier"
)
_OPERATORS = re.compile(
    r"__([ri]?(add|sub|mul|truediv|floordiv|mod|pow|matmul|and|or|xor)"
    r"|neg|abs|invert|eq|ne|lt|le|gt|ge|[gs]etitem)__"
)
# The next patterns are for plain names: `batchmatmul` is `BatchMatMulExt` and `batch_matmul`.
_COLLECTIVE = re.compile(
    r"\w*(allreduce|allgather|reducescatter|all(to|2)all)\w*|\w*i?(send|recv|receive)|dist(comm)\w+"
    r"|(collective|innercomm|neighborexchange)\w*|\w+(into|scatter)tensor|moedistribute\w+"
)
_NOT_COMPUTING = re.compile(
    r"view(as\w*)?|reshape(as)?|(un)?flatten|ravel|(un)?squeeze|expand(as|dims)?|broadcastto|t"
    r"|transpose|permute|swap(axes|dims)|move(axis|dim)|narrow|select|slice|diagonal|adjoint"
    r"|(tensor|[hvd])?split(tensor|withsize)?|chunk|unbind|unstack|(new)?empty(like)?|asstrided"
    r"|(dyn|tensor)?shape|size|rank|dtype|typeof|n?dim(ension)?|numel|nelement|stride|eps|\w*storage\w*"
    r"|is(tensor|complex|floatingpoint|signed|contiguous|pinned|shared|init|nonzero|constant)"
    r"|item|tolist|(as)?numpy|value|data(ptr|sync)|getbytes|todlpack|initdata|assignvalue\w*"
    r"|stopgradient|depend|identity|load|updatestate|\w*hooks?|insertgradientof|requiresgrad|set"
    r"|flushfromcache|waitpipeline|offload\w*|pinmemory|delete|generator|print|\w*summary|assert"
    r"|partial"
)
_FILLS = r"(inplace)?(copy|fill(scalar|tensor)?|zero|uniform|normal|random|exponential)"
_REARRANGES = re.compile(
    r"to|moveto|type(as)?|astype|cast|contiguous|clone|deepcopy|float|double|half|bfloat16|int|long"
    r"|short|byte|bool|(con)?cat|(h|v|d|column|row)?stack|repeat(interleave)?|tile|clamp|diag"
    r"|diagflat|diagembed|tri[lu](indices)?|atleast\dd|(new)?(zeros|ones|full)(like)?|a?range"
    r"|(lin|log)space|eye|randn?|randint|randperm|scalartotensor|tupletoarray|" + _FILLS
)
_CORE = re.compile(
    r"\w*matmul\w*|b?mm|mv|(add|badd)b?m[mv]|addr|linear|(bi)?dense|conv\w+|embedding|\w*attention\w*"
    r"|\w*(batch|instance|layer|group|rms)norm\w*"
)


class Api(NamedTuple):
    """A function, a method or a primitive of MindSpore's, under msprobe's name for it."""

    name: str  # `Mint.tanh`, or `Primitive.MatMul`.
    kind: Kind


class Home(NamedTuple):
    """An attribute through which an API is called."""

    owner: Any
    attribute: str
    api: Api


def functions() -> Iterator[Home]:
    """Yield each function's homes, with the names under which built-in layers hold it."""
    known: dict[Any, Api] = {}
    spaces = {f"mindspore.{name}": prefix for name, prefix in _NAMESPACES.items()}
    for name, prefix in spaces.items():
        for attribute, function in _functions_of(sys.modules.get(name)):
            if attribute[0] != "_" and not _NOT_APIS.fullmatch(attribute):
                collective = _is_collective(function)
                if collective or prefix != "Distributed.":
                    api = _api(("Distributed." if collective else prefix) + attribute, collective)
                    known.setdefault(function, api)
                    yield Home(sys.modules[name], attribute, api)
    for name, module in list(sys.modules.items()):
        if name.startswith(_LAYERS) and name not in spaces:
            for attribute, function in _functions_of(module):
                if function in known:
                    yield Home(module, attribute, known[function])
    # These run no primitive, so a job that imported one by name would go unseen.
    overloads = sys.modules.get("mindspore.ops.functional_overload")
    for attribute, function in _functions_of(overloads):
        if function in known and hasattr(overloads, instance := f"_{attribute}_instance"):
            yield Home(overloads, instance, known[function])


def methods() -> Iterator[Home]:
    members = {k: v for cls in reversed(mindspore.Tensor.__mro__) for k, v in vars(cls).items()}
    for attribute, member in members.items():
        public = attribute[0] != "_" and not attribute.startswith("set_")
        plain = isinstance(member, FunctionType | MethodDescriptorType)
        if plain and (public or _OPERATORS.fullmatch(attribute)):
            yield Home(mindspore.Tensor, attribute, _api(f"Tensor.{attribute}", False))


def primitive_classes() -> Iterator[type]:
    """Yield those with a `__call__` of their own. A `constexpr` is only a Python function."""
    base = mindspore.ops.Primitive
    found, seen = [base], {base}
    for cls in found:  # The list grows as we go.
        found += [sub for sub in cls.__subclasses__() if sub not in seen]
        seen.update(cls.__subclasses__())
    found += vars(sys.modules["mindspore.ops.auto_generate.pyboost_inner_prim"]).values()
    for cls in found:
        if isinstance(cls, type) and "__call__" in vars(cls) and "<locals>" not in cls.__qualname__:
            defined_in = getattr(vars(cls)["__call__"], "__module__", None) or ""
            if defined_in.startswith("mindspore.ops."):
                yield cls


def primitive_of(instance: Any) -> Api:
    """Return the API of a primitive. Some have no class of their own, as `Primitive("typeof")`."""
    if instance.__class__ is mindspore.ops.Primitive:
        return _api(f"{PRIMITIVE}.{instance.name}", False)
    return primitive(instance.__class__)


@cache
def primitive(cls: type) -> Api:
    """The job's own class may have a built-in's name, and must not be judged by its template."""
    name = re.sub(r"^_Pyboost(\w+)Prim$", r"\1", cls.__name__)
    built_in = cls.__module__.startswith("mindspore.")
    return _api(f"{PRIMITIVE}.{name if built_in else f'Custom{name}'}", _is_collective(cls))


def attributes_of(instance: Any) -> dict[str, Any]:
    """Return the arguments of a primitive's constructor."""
    given: dict[str, Any] = getattr(instance, "init_attrs", {})
    if given.keys() != {"name"}:
        return given
    # A constructor that calls its base's, as `Dropout2D`'s does, wipes the record of them.
    held = {**vars(instance), **instance.attrs}
    return {key: held[key] for key in _parameters(instance.__class__) if key in held}


@cache
def _parameters(cls: Any) -> list[str]:
    return [key for key in inspect.signature(cls.__init__).parameters if key != "name"]


def computes(api: Api, args: Any) -> bool:
    if api.name == "Tensor.__getitem__":  # Indexing by numbers and slices gives a view.
        parts = args[1] if isinstance(args[1], tuple) else args[1:]
        return any(isinstance(part, mindspore.Tensor | list) for part in parts)
    return api.kind.risk is not Risk.NONE


def public_name(api: Api) -> str:
    """Return a name such as `mindspore.ops.add`."""
    family, _, name = api.name.partition(".")
    spaces = {prefix: space for space, prefix in _NAMESPACES.items()}
    return f"mindspore.{spaces.get(f'{family}.', family)}.{name}"


def plain_name(name: str) -> str:
    bare = name.rpartition(".")[2].replace("_", "").lower()
    return re.sub(r"(?<=.)(ext)?(view)?$", "", bare)


def _functions_of(module: Any) -> list[tuple[str, Any]]:
    members = vars(module) if module is not None else {}
    return [(name, value) for name, value in members.items() if isinstance(value, FunctionType)]


def _is_collective(member: Any) -> bool:
    parts = str(member.__module__).split(".")
    communicates = {"communication", "distributed", "comm_ops"}.intersection(parts)
    return bool(communicates or _COLLECTIVE.fullmatch(plain_name(member.__name__)))


@cache
def _api(name: str, collective: bool) -> Api:
    plain = plain_name(name)
    if collective or _CORE.fullmatch(plain):
        risk = Risk.CORE
    elif _NOT_COMPUTING.fullmatch(plain) and name not in ("Functional.select", "Primitive.Select"):
        risk = Risk.NONE
    else:
        risk = Risk.ALL if _REARRANGES.fullmatch(plain) else Risk.FOCUS
    in_place = writes_first_argument(name.rpartition(".")[2]) or plain.startswith("inplace")
    overwrites = in_place and bool(re.fullmatch(_FILLS, plain))
    return Api(name, Kind(risk, in_place, overwrites, collective))
