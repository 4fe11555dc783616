"""The device's process: it runs the kernels that one job launches, and plants the faults.

It is apart from the job, so a kernel needs neither the job's GIL nor its Python. The runtime
starts it with a socket as file 3 and the device's memory as file 4.
"""

import inspect
import json
import mmap
import os
import re
import socket
import traceback
from dataclasses import replace
from functools import partial

import numpy as np

from tests.cann import registry
from tests.cann.kernels.cube import USE_HF32
from tests.cann.registry import Dtype, Int8, Out, Ref, Resized
from tests.cann.tensors import DTYPES, Tensor, chip

_USUAL_FAULT = "1.03"


def _decode(memory, fields):
    if "tensor" in fields:
        address, dtype, shape, *others = fields["tensor"]
        return Tensor(memory, address, DTYPES[dtype], tuple(shape), *others)
    if "scalar" in fields:
        dtype, data = fields["scalar"]
        return Tensor(bytes.fromhex(data), 0, DTYPES[dtype], (), ()).read().item()
    if "constant" in fields:
        dtype, shape, data = fields["constant"]
        flat = Tensor(bytes.fromhex(data), 0, DTYPES[dtype], (int(np.prod(shape)),), (1,))
        return flat.read().reshape(shape)
    return fields


def _read(value):
    if isinstance(value, list):
        return [_read(item) for item in value]
    return value.read() if isinstance(value, Tensor) else value


def _fault(request):
    """Return the fault that is planted in this kernel, and the output that it is in."""
    for planted in request["faults"].split(","):
        planted, _, output = planted.partition("@")
        name, _, kind = planted.partition(":")
        if re.fullmatch(rf"{name}(V\d+)?", request["name"]):
            return kind or _USUAL_FAULT, int(output or 0)
    return "", 0


def _run_aclnn(request, fault):
    parameters, function = registry.KERNELS[request["name"]]
    given, outputs = [], []
    for kind, value in zip(parameters, request["arguments"], strict=True):
        if kind in (Out, Ref):
            outputs.append(value)
        if kind is Dtype:
            value = DTYPES.get(value)
        elif kind is Int8 and fault == "hf32":  # Only `cubeMathType` has that type.
            value = USE_HF32
        given.append(value if kind in (Out, Tensor) else _read(value))
        if fault == "misindex" and getattr(given[-1], "dtype", None) in (np.int32, np.int64):
            given[-1] = given[-1] + 40
    results = function(*given)
    if fault == "clobber":
        results = np.array(results)  # It may be a view of the input.
        request["arguments"][0].write(0)
    return outputs, results


def _run_aclop(request):
    if (function := registry.ACLOPS.get(request["name"])) is None:
        raise NotImplementedError("the stand-in has no such aclop operator")
    # Those that begin with an underscore steer CANN's compiler.
    attributes = {name: value for name, value in request["attributes"] if name[0] != "_"}
    parameters = inspect.signature(function).parameters
    if "outputs" in parameters:
        attributes["outputs"] = request["outputs"]
    inputs = zip(parameters.values(), request["inputs"], strict=False)
    written = [value for parameter, value in inputs if parameter.annotation is Ref]
    return written + request["outputs"], function(*_read(request["inputs"]), **attributes)


def _write(output, values, fault):
    if isinstance(output, list) and values is not None:
        for item, its_values in zip(output, values, strict=True):
            _write(item, its_values, fault)
        return
    if output is None or values is None or not output.size:
        return
    if fault == "stray":
        steps = zip(output.shape, output.strides, strict=True)
        end = output.offset + 1 + sum((size - 1) * step for size, step in steps)
        replace(output, shape=(), strides=(), offset=end).write(0)
    elif fault and fault not in ("hf32", "clobber", "misindex"):
        values = values * np.float32(fault) if "float" in output.dtype else np.equal(values, 0)
    output.write(output.saturated(values))


def run(request):
    """Run one launch, and return the runtime's answer."""
    chip.name, chip.saturates = request["chip"], request["saturates"]
    fault, spoiled = _fault(request)
    if fault == "crash":
        raise RuntimeError("a planted crash")
    outputs, results = _run_aclnn(request, fault) if "arguments" in request else _run_aclop(request)
    if isinstance(results, Resized):
        values = np.asarray(results.values)
        _write(replace(outputs[0], shape=(values.size,), strides=(1,)), values, fault)
        return " ".join(map(str, ["ok", outputs[0].handle, *values.shape]))
    if len(outputs) == 1:
        results = [results]
    for position, (output, values) in enumerate(zip(outputs, results or (), strict=True)):
        _write(output, values, fault if position == spoiled else "")
    return "ok"


def main():
    os.closerange(5, 1 << 16)
    os.dup2(1, 2)  # Until here, a failure to start is the runtime's answer.
    decode = partial(_decode, mmap.mmap(4, 0))
    registry.load()
    np.seterr(all="ignore")
    with socket.socket(fileno=3).makefile("rw") as runtime:
        for line in runtime:
            try:
                answer = run(json.loads(line, object_hook=decode))
            except Exception as error:
                answer = f"{line[:40]}: {error!r} {traceback.extract_tb(error.__traceback__)[-2:]}"
            print(answer, file=runtime, flush=True)


if __name__ == "__main__":
    main()
