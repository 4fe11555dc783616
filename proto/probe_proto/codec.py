"""Calls to and from a protobuf header and the raw buffers that follow it."""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from probe_proto.call import Buffer, Call, Site, Symbol, Tensor, Value
from probe_proto.errors import WireError
from probe_proto.messages import message

# Real calls nest two or three deep, and PyTorch's kernels take at most 64 dimensions.
MAX_NESTING = 32
MAX_DIMENSIONS = 64
MAX_NAME = 1000
_MAX_MARK_BYTES = 1 << 20


class Label(NamedTuple):
    """What a report needs to know of a call, beside its verdict."""

    operator: str
    site: Site


def encode(call: Call) -> tuple[bytes, list[Buffer]]:
    """Return the header and the buffers. Tensors that share a `data` object share a buffer."""
    record = message("Record")()
    out = record.call
    out.operator = _text(call.operator)
    out.schema = _text(call.schema)
    out.unreadable = _text(call.unreadable)
    out.stray_bytes = call.stray_bytes
    out.framework = call.framework
    out.site.step = call.site.step
    out.site.backward = call.site.backward
    out.site.api = _text(call.site.api)
    out.site.module = _text(call.site.module)
    out.site.source = _text(call.site.source)
    out.precision.update(call.precision)

    encoder = _Encoder()
    for argument in call.args:
        encoder.value(out.args.add(), argument)
    for name, argument in call.kwargs.items():
        encoder.value(out.kwargs.add(name=_text(name)).value, argument)
    encoder.value(out.result, call.result)
    encoder.value(out.outputs, call.outputs)
    encoder.value(out.incoming, call.incoming)
    for position, tensor in call.writes.items():
        encoder.tensor(out.writes.add(position=position).after, tensor)
    out.buffers.extend(len(buffer) for buffer in encoder.buffers)
    return record.SerializeToString(), encoder.buffers


def outline(header: Buffer) -> tuple[str | None, Any]:
    """Return a record's kind, with its `Label`, `StepEnd` or `End`. No value is built."""
    record = _parse("Outline", header)
    kind = record.WhichOneof("kind")
    if kind is None:
        return None, None
    content = getattr(record, kind)
    if kind == "call":
        return kind, Label(content.operator[:MAX_NAME], _site(content.site, MAX_NAME))
    if len(content) > _MAX_MARK_BYTES:
        raise WireError(f"the end of a step or a stream is over {_MAX_MARK_BYTES >> 20} MiB")
    return kind, _parse("End" if kind == "end" else "StepEnd", content)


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
        precision=dict(source.precision),
        unreadable=source.unreadable,
        stray_bytes=source.stray_bytes,
        outputs=_value(source.outputs, buffers),
        incoming=_value(source.incoming, buffers),
        framework=source.framework,
    )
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


class _Encoder:
    def __init__(self) -> None:
        self.buffers: list[Buffer] = []
        self._indices: dict[int, int] = {}

    def value(self, out: Any, value: Value) -> None:
        match value:
            case None:
                pass
            case Tensor():
                self.tensor(out.tensor, value)
            case bool():
                out.boolean = value
            case int() if value >= 1 << 63:
                out.unsigned = value
            case int():
                out.integer = value
            case float():
                out.real = value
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
                    self.value(values.items.add(), item)
            case _:
                raise TypeError(f"a call cannot hold a {type(value).__name__}")

    def tensor(self, out: Any, tensor: Tensor) -> None:
        out.buffer = self._indices.setdefault(id(tensor.data), len(self.buffers))
        if out.buffer == len(self.buffers):
            self.buffers.append(tensor.data)
        out.dtype = tensor.dtype
        out.shape.extend(tensor.shape)
        out.strides.extend(tensor.strides)
        out.storage = tensor.storage
        out.offset = tensor.offset
        out.device = tensor.device
        out.requires_grad = tensor.requires_grad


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
