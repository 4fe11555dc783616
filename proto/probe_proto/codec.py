"""Calls to and from a protobuf header and the raw buffers that follow it."""

import math
from collections.abc import Mapping
from dataclasses import fields
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from probe_proto.call import RESULT, Buffer, Call, Excerpt, Site, Symbol, Tensor, Value
from probe_proto.collectives import Part, Sketch
from probe_proto.errors import WireError
from probe_proto.fused_communication import Block
from probe_proto.messages import message
from probe_proto.replicas import Replica

# Real calls nest two or three deep, and PyTorch's kernels take at most 64 dimensions.
MAX_NESTING = 32
MAX_DIMENSIONS = 64
MAX_NAME = 1000
MAX_MEMBERS = 1 << 20
_MAX_MARK_BYTES = 1 << 20
_REMEMBERED = 4096  # Of each kind of part.
_TENSOR_FIELDS = (
    "dtype", "shape", "strides", "storage", "offset", "device", "requires_grad", "buffer",
)  # fmt: skip


class Label(NamedTuple):
    """What a report needs to know of a call, beside its verdict."""

    operator: str
    site: Site


class Membership(NamedTuple):
    """What the server needs of a call with a `Part`, to find those that belong with it."""

    label: Label
    group: str
    number: int  # The part's `count`.
    members: tuple[range, ...]
    position: int  # The part's `index`.
    since: float
    sent_at: float


def encode(call: Call) -> tuple[bytes, list[Buffer]]:
    """Return the header and the buffers. Tensors that share a `data` object share a buffer.

    Protobuf reads messages that follow one another as one. So the header is put together from
    parts, most of which earlier calls have had too.
    """
    encoder = _Encoder()
    parts = [
        heading(call.operator, call.schema, call.precision, call.site, call.framework),
        *[encoder.part("args", argument) for argument in call.args],
        *[encoder.part("kwargs", value, name) for name, value in call.kwargs.items()],
        *[encoder.part("writes", tensor, at) for at, tensor in call.writes.items()],
        encoder.part("result", call.result),
    ]
    if call.outputs is not None or call.incoming is not None:
        parts += encoder.part("outputs", call.outputs), encoder.part("incoming", call.incoming)
    if call.unreadable or call.stray_bytes:
        parts.append(_part(unreadable=_text(call.unreadable), stray_bytes=call.stray_bytes))
    if call.rerun:
        parts.append(_part(rerun=True, runs=call.runs, seeded=call.seeded))
    if call.part is not None:
        part, replica = _part_message(call.part), call.replica and vars(call.replica)
        parts.append(_part(part=part, replica=replica, since=call.since, sent_at=call.sent_at))
    if call.gradient_check:
        parts.append(_part(gradient_check=True))
    if call.excerpts:
        parts.append(_part(excerpts=map(_excerpt_message, call.excerpts)))
        parts += [encoder.whole_part("originals", v, at) for at, v in call.originals.items()]
    parts += map(_size, map(len, encoder.buffers))
    return b"".join(parts), encoder.buffers


def heading(
    operator: str, schema: str, precision: Mapping[str, str], site: Site, framework: str = ""
) -> bytes:
    """Return the part of a call's header that holds no value."""
    kind = _kind(operator, schema, framework, tuple(precision.items()))
    return kind + _place(site.api, site.backward, site.module, site.source) + _step(site.step)


def outline(header: Buffer) -> tuple[str | None, Any]:
    """Return a record's kind, with its message, a call's `Label` or a part's `Membership`."""
    record = _parse("Outline", header)
    kind = record.WhichOneof("kind")
    if kind is None:
        return None, None
    content = getattr(record, kind)
    if kind == "call":
        label = Label(content.operator[:MAX_NAME], _site(content.site, MAX_NAME))
        if content.HasField("part"):
            return "part", _membership(label, content)
        if content.gradient_check:
            return "gradient_check", label
        return "rerun" if content.rerun else kind, label
    if len(content) > _MAX_MARK_BYTES:
        raise WireError(f"the end of a step or a stream is over {_MAX_MARK_BYTES >> 20} MiB")
    return kind, _parse(kind.title().replace("_", ""), content)


def buffer_sizes(header: Buffer) -> list[int]:
    return list(_parse("Contents", header).call.buffers)


def operator_in_need_of_reference(header: Buffer) -> str:
    """Return the operator of a PyTorch call, unless a stray write makes it wrong in any case."""
    call = _parse("Contents", header).call
    return "" if call.framework or call.stray_bytes else str(call.operator)


def decode(header: Buffer, payload: Buffer) -> Call:
    """Return the call. Its tensors are views of `payload`."""
    record = _parse("Record", header)
    if record.WhichOneof("kind") != "call":
        raise WireError("the record is not a call")
    source = record.call
    if sum(source.buffers) != len(payload):
        raise WireError(f"the call lists {sum(source.buffers)} bytes, but brings {len(payload)}")
    view = memoryview(payload)
    buffers = [view[a:b] for a, b in pairwise(accumulate(source.buffers, initial=0))]
    call = Call(
        operator=source.operator,
        site=_site(source.site),
        schema=source.schema,
        args=tuple(_value(item, buffers) for item in source.args),
        kwargs={item.name: _value(item.value, buffers) for item in source.kwargs},
        result=_value(source.result, buffers),
        writes={item.position: _tensor(item.after, buffers) for item in source.writes},
        precision=dict(sorted(source.precision.items())),  # A map has no order of its own.
        unreadable=source.unreadable,
        stray_bytes=source.stray_bytes,
        outputs=_value(source.outputs, buffers),
        incoming=_value(source.incoming, buffers),
        framework=source.framework,
        rerun=source.rerun,
        runs=source.runs,
        seeded=source.seeded,
        gradient_check=source.gradient_check,
    )
    if source.HasField("part"):
        call.part, call.since, call.sent_at = _part_of(source.part), source.since, source.sent_at
        call.replica = _replica(source.replica) if source.HasField("replica") else None
    if source.excerpts:
        call.excerpts = tuple(_excerpt(item, call) for item in source.excerpts)
        call.originals = {at: _value(item, buffers) for at, item in source.originals.items()}
        if call.originals and max(call.originals) >= len(call.arguments):
            raise WireError("the call gives the original of an argument that it does not have")
    if call.writes and max(call.writes) >= len(call.inputs):
        raise WireError("the call writes an argument that it does not have")
    return call


def _parse(name: str, data: Buffer) -> Any:
    from google.protobuf.message import DecodeError

    try:
        return message(name).FromString(bytes(data))
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise WireError(f"a record's header is damaged or nested too deeply: {error}") from None


def _site(site: Any, longest: int | None = None) -> Site:
    api, module, source = site.api[:longest], site.module[:longest], site.source[:longest]
    return Site(site.step, api, site.backward, module, source)


def _text(text: str) -> str:
    """Protobuf refuses lone surrogates, which Python puts in file names that are not UTF-8."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _part(**fields: Any) -> bytes:
    serialized: bytes = message("Record")(call=message("Call")(**fields)).SerializeToString()
    return serialized


@lru_cache(_REMEMBERED)
def _kind(operator: str, schema: str, framework: str, flags: tuple[tuple[str, str], ...]) -> bytes:
    return _part(
        operator=_text(operator), schema=_text(schema), framework=framework, precision=dict(flags)
    )


@lru_cache(_REMEMBERED)
def _place(api: str, backward: bool, module: str, source: str) -> bytes:
    texts = {"api": _text(api), "module": _text(module), "source": _text(source)}
    return _part(site=message("Site")(backward=backward, **texts))


@lru_cache(1)
def _step(step: int) -> bytes:
    return _part(site=message("Site")(step=step))


@lru_cache(_REMEMBERED)
def _size(size: int) -> bytes:
    return _part(buffers=[size])


class _Encoder:
    def __init__(self) -> None:
        self.buffers: list[Buffer] = []
        self._indices: dict[int, int] = {}

    def part(self, field: str, value: Value, label: int | str = 0) -> bytes:
        if isinstance(value, Tensor):
            return _tensor_part(field, label, *self._described(value))
        if value is None or isinstance(value, int):
            return _plain_part(field, label, value)
        return self.whole_part(field, value, label)

    def whole_part(self, field: str, value: Value, label: int | str) -> bytes:
        record = message("Record")()
        self._value(_slot(record.call, field, label), value)
        serialized: bytes = record.SerializeToString()
        return serialized

    def _described(self, t: Tensor) -> tuple[Any, ...]:
        if (buffer := self._indices.setdefault(id(t.data), len(self.buffers))) == len(self.buffers):
            self.buffers.append(t.data)
        return t.dtype, t.shape, t.strides, t.storage, t.offset, t.device, t.requires_grad, buffer

    def _value(self, out: Any, value: Value) -> None:
        match value:
            case None:
                pass
            case float():
                out.real = value
            case Tensor():
                out.tensor.MergeFromString(_tensor_message(*self._described(value)))
            case bool():
                out.boolean = value
            case int() if value >= 1 << 63:
                out.unsigned = value
            case int():
                out.integer = value
            case complex():
                out.complex.real, out.complex.imag = value.real, value.imag
            case str():
                out.text = _text(value)
            case Symbol():
                out.symbol.kind, out.symbol.name = value.kind, value.name
            case list() | tuple():
                values = out.list if isinstance(value, list) else out.tuple
                values.SetInParent()
                for item in value:
                    self._value(values.items.add(), item)
            case _:
                raise TypeError(f"a call cannot hold a {type(value).__name__}")


def _slot(call: Any, field: str, label: int | str) -> Any:
    if field == "args":
        return call.args.add()
    if field == "originals":
        return call.originals[label]
    return (
        call.kwargs.add(name=_text(str(label))).value if field == "kwargs" else getattr(call, field)
    )


@lru_cache(_REMEMBERED, typed=True)
def _plain_part(field: str, label: int | str, value: int | None) -> bytes:
    return _Encoder().whole_part(field, value, label)


@lru_cache(_REMEMBERED)
def _tensor_part(field: str, label: int | str, *described: Any) -> bytes:
    record = message("Record")()
    if field == "writes":
        out = record.call.writes.add(position=label).after
    else:
        out = _slot(record.call, field, label).tensor
    out.MergeFromString(_tensor_message(*described))
    serialized: bytes = record.SerializeToString()
    return serialized


@lru_cache(_REMEMBERED)
def _tensor_message(*described: Any) -> bytes:
    fields = dict(zip(_TENSOR_FIELDS, described, strict=True))
    serialized: bytes = message("Tensor")(**fields).SerializeToString()
    return serialized


def _value(source: Any, buffers: list[memoryview], depth: int = 0) -> Value:
    if depth > MAX_NESTING:
        raise WireError(f"its lists are nested more than {MAX_NESTING} deep")
    match source.WhichOneof("kind"):
        case None:
            return None
        case "tensor":
            return _tensor(source.tensor, buffers)
        case "complex":
            return complex(source.complex.real, source.complex.imag)
        case "symbol":
            return Symbol(source.symbol.kind, source.symbol.name)
        case "list":
            return [_value(item, buffers, depth + 1) for item in source.list.items]
        case "tuple":
            return tuple(_value(item, buffers, depth + 1) for item in source.tuple.items)
        case kind:
            scalar: Value = getattr(source, kind)
            return scalar


def _tensor(source: Any, buffers: list[memoryview]) -> Tensor:
    if source.buffer >= len(buffers):
        raise WireError("a tensor names a buffer that the call does not have")
    if len(source.shape) != len(source.strides):
        raise WireError("a tensor's shape and strides differ in length")
    if len(source.shape) > MAX_DIMENSIONS:
        raise WireError(f"a tensor has more than {MAX_DIMENSIONS} dimensions")
    return Tensor(
        dtype=source.dtype,
        shape=tuple(source.shape),
        strides=tuple(source.strides),
        data=buffers[source.buffer],
        storage=source.storage,
        offset=source.offset,
        device=source.device,
        requires_grad=source.requires_grad,
    )


def _excerpt_message(excerpt: Excerpt) -> Any:
    kept = [{"dimension": at, "indices": indices} for at, indices in excerpt.kept.items()]
    return message("Excerpt")(**{**vars(excerpt), "kept": kept})


def _excerpt(source: Any, call: Call) -> Excerpt:
    kept = {item.dimension: list(item.indices) for item in source.kept}
    at, shape = source.argument, tuple(source.shape)
    excerpt = Excerpt(at, shape, tuple(source.strides), source.offset, kept)
    given = call.arguments
    part = call.result if at == RESULT else given[at] if 0 <= at < len(given) else None
    fits = (
        isinstance(part, Tensor)
        and len(shape) == len(excerpt.strides)
        and all(0 < size < 1 << 63 for size in shape)
        and all(d < len(shape) and max(kept[d], default=1 << 63) < shape[d] for d in kept)
        and part.shape == excerpt.kept_shape
    )
    if not fits:
        raise WireError("an excerpt does not fit the tensor that it describes")
    return excerpt


def _part_message(part: Part) -> Any:
    values = {name: _text(v) if isinstance(v, str) else v for name, v in vars(part).items()}
    values["members"] = [{"start": r.start, "count": len(r), "step": r.step} for r in part.members]
    for name in "inputs", "outputs", "blocks":
        values[name] = list(map(vars, getattr(part, name)))
    return message("Part")(**values)


def _members(part: Any) -> tuple[range, ...]:
    size = sum(run.count for run in part.members)
    if not (part.index < size <= MAX_MEMBERS and all(r.step and r.count for r in part.members)):
        raise WireError("a part does not fit the members that it lists")
    return tuple(range(r.start, r.start + r.count * r.step, r.step) for r in part.members)


def _membership(label: Label, call: Any) -> Membership:
    part, times = call.part, (call.since, call.sent_at)
    if not all(map(math.isfinite, times)):
        raise WireError("a part's times are not numbers")
    return Membership(label, part.group[:MAX_NAME], part.count, _members(part), part.index, *times)


def _values_of(kind: type, source: Any) -> dict[str, Any]:
    """Return a message's fields for the dataclass of its name, with repeated ones as tuples."""
    values = {each.name: getattr(source, each.name) for each in fields(kind)}
    plain = str, bytes, int, float
    return {name: v if isinstance(v, plain) else tuple(v) for name, v in values.items()}


def _part_of(source: Any) -> Part:
    values = _values_of(Part, source)
    values["members"] = _members(source)
    for name, kind in ("inputs", Sketch), ("outputs", Sketch), ("blocks", Block):
        values[name] = tuple(kind(**_values_of(kind, each)) for each in values[name])
    return Part(**values)


def _replica(source: Any) -> Replica:
    size = len(source.names)
    if not size or len(source.checksums) != size or len(source.anchors) % size:
        raise WireError("a replica's checksums do not fit its names")
    return Replica(**_values_of(Replica, source))
