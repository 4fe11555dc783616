"""Makes the calls that an NPU would send, from kernels written with PyTorch's own functions."""

from functools import cache
from pathlib import Path

import torch

from probe_proto.call import Call, Tensor, leaves, map_leaves
from probe_proto.torch_values import read_elements, to_symbol
from probe_server.replay import templates
from probe_server.verdict.outcome import worst
from tests.support.recorder import rows_of

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
BUILDS = ["2.1.0.post8", "2.5.1", "2.7.1", "2.9.0", "2.13.0", "2.14.0"]


@cache
def schemas(build=BUILDS[-1]):
    """Return what a build of torch_npu registers, for the operators that have a reference."""
    lines = []
    files = sorted(Path(__file__).with_name("npu_schemas").glob("*.txt"))
    for line in (line for file in files for line in file.read_text().splitlines()[1:]):
        first, last, schema = line.split(" ", 2)
        if BUILDS.index(first) <= BUILDS.index(build) <= BUILDS.index(last):
            lines.append(schema)
    for name in ("matmul_backward", "native_dropout", "native_dropout_backward"):
        lines.append(str(getattr(torch.ops.aten, name).default._schema))
    return {line.partition("(")[0].partition("::")[2]: line for line in lines}


def make_call(name, kernel, *args, **kwargs):
    """`name` is an operator of `schemas`, or a schema. Its tensors are said to be on an NPU."""
    schema = schemas().get(name, name)
    operator = schema.partition("(")[0].replace("::", ".")
    live = [v for v in leaves([args, list(kwargs.values())]) if torch.is_tensor(v)]
    storages = {id(tensor): number for number, tensor in enumerate(live)}

    def wire(value):
        if not torch.is_tensor(value):
            return to_symbol(value) or value
        dtype = str(value.dtype).removeprefix("torch.")
        return Tensor(
            dtype, tuple(value.shape), value.stride(), read_elements(value),
            storage=storages.get(id(value), len(live)), device="npu:0",
            requires_grad=value.requires_grad,
        )  # fmt: skip

    before = [wire(tensor) for tensor in live]
    sent = map_leaves(wire, args), {key: map_leaves(wire, v) for key, v in kwargs.items()}
    result = map_leaves(wire, kernel(*args, **kwargs))
    after = enumerate(map(wire, live))
    return Call(
        operator if operator.count(".") == 2 else f"{operator}.default",
        schema=schema, args=sent[0], kwargs=sent[1], result=result,
        writes={i: tensor for i, tensor in after if tensor.data != before[i].data},
    )  # fmt: skip


def placeholder_call(text, by_keyword=False):
    """Return a call that gives each required argument, and leaves the others at their defaults."""
    schema, tensor = torch._C.parse_schema(text), Tensor("float32", (), (), bytes(4))
    given = {}
    for p in schema.arguments:
        if not p.has_default_value():
            kinds = {"List[Tensor]": [tensor] * len(schema.returns), "bool": False}
            given[p] = kinds.get(str(p.type), tensor)
    kwargs = {p.name: value for p, value in given.items() if p.kwarg_only or by_keyword}
    return Call(
        f"{schema.name.replace('::', '.')}.{schema.overload_name or 'default'}",
        schema=text,
        args=tuple(value for p, value in given.items() if p.name not in kwargs),
        kwargs=kwargs,
        result=tensor if len(schema.returns) == 1 else (tensor,) * len(schema.returns),
    )


def judged(call):
    """Return the worst status of the call's rows, and their messages."""
    rows = rows_of(call)
    return worst(row.status for row in rows).value, " ".join(r.message for r in rows).strip()


def check(name, kernel, *args, **kwargs):
    return judged(make_call(name, kernel, *args, **kwargs))


def replay_of(call):
    return next(templates.replays(call)).prepared()


def is_float(value):
    return torch.is_tensor(value) and value.is_floating_point()


def honest(function, dtype, single=()):
    """Return a kernel that computes in float32 or better. Results in `single` stay that fine."""
    wide = torch.promote_types(dtype, torch.float32)

    def cast(value, to):
        return map_leaves(lambda v: v.to(to) if is_float(v) else v, value)

    def kernel(*args, **kwargs):
        result = function(*cast(args, wide), **{k: cast(v, wide) for k, v in kwargs.items()})
        if not isinstance(result, tuple):
            return cast(result, dtype)
        return tuple(cast(v, wide if i in single else dtype) for i, v in enumerate(result))

    return kernel


def altered(kernel, index, change):
    """Return `kernel` with `change` applied to one of its outputs."""

    def faulty(*args, **kwargs):
        result = kernel(*args, **kwargs)
        target = list(leaves(result))[index]
        changed = iter([change(v) if i == index else v for i, v in enumerate(leaves(result))])
        assert torch.is_tensor(target)
        return map_leaves(lambda _: next(changed), result)

    return faulty


def gradients(function, grad, *inputs):
    """Return what autograd makes of `grad` at the first output of `function`."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    found = torch.autograd.grad(next(leaves(function(*inputs))), inputs, grad)
    return found if len(found) > 1 else found[0]


def assert_reference_agrees(call):
    """For a call in float64. Outputs that are not judged are left out."""
    replay = replay_of(call)
    expected = replay.comparable(replay.evaluate(replay.wide_arguments()))
    actual = replay.comparable([output.actual for output in replay.outputs])
    pairs = [pair for pair in zip(actual, expected, strict=True) if torch.is_tensor(pair[1])]
    assert pairs
    for theirs, ours in pairs:
        torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-11)


def reference_gradient(call, name, grad):
    """Return the gradient of the argument `name`, by autograd through the reference."""
    replay = replay_of(call)
    arguments = replay.wide_arguments()
    return gradients(
        lambda x: replay.evaluate(arguments.replaced(**{name: x})), grad, arguments[name]
    )
