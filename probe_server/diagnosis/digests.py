"""Digests by which calls on different devices are found to be alike."""

import xxhash

from probe_proto.call import Call, Symbol, Tensor, leaves

# A kernel may be picked by its inputs' alignment, which goes no further than this.
_ALIGNMENT = 512


def of_signature(call: Call) -> str:
    """Digest all that picks a kernel. A real number does not, and may differ from step to step."""
    return _digest(call, with_values=False)


def of_inputs(call: Call) -> str:
    return _digest(call, with_values=True)


def _digest(call: Call, with_values: bool) -> str:
    digest = xxhash.xxh3_64()
    parts: list[object] = [call.operator, sorted(call.precision.items()), list(call.kwargs)]
    parts += [(each.shape, each.strides, each.kept) for each in call.excerpts]
    for value in leaves([call.args, list(call.kwargs.values()), call.outputs, call.incoming]):
        if isinstance(value, Tensor):
            layout = value.shape, value.strides, value.offset % _ALIGNMENT, value.storage
            parts.append((value.dtype, value.device.partition(":")[0], *layout))
            if with_values:
                digest.update(value.data)
        elif isinstance(value, Symbol) and value.kind == "device":
            parts.append(value.name.partition(":")[0])
        elif with_values or not isinstance(value, (float, complex)):
            parts.append(value)
    digest.update(ascii(parts).encode())
    return digest.hexdigest()
