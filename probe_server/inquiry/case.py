"""What tells the calls of one operator apart in a finding."""

from probe_proto.call import Call, Tensor, leaves


def is_contiguous(record: Tensor) -> bool:
    step = 1
    for size, stride in zip(reversed(record.shape), reversed(record.strides), strict=True):
        if size > 1 and stride != step:
            return 0 in record.shape
        step *= size
    return True


def case_of(call: Call) -> list[str]:
    """Return the dtypes, the shapes and the layout of a call's inputs."""
    tensors = call.inputs or [v for v in leaves(call.result) if isinstance(v, Tensor)]
    shapes = [str(list(tensor.shape)) for tensor in tensors[:4]] + ["..."] * (len(tensors) > 4)
    return [
        ", ".join(dict.fromkeys(tensor.dtype[:20] for tensor in tensors))[:100],
        ", ".join(shapes)[:200],
        "contiguous" if all(map(is_contiguous, tensors)) else "strided",
    ]
