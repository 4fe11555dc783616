"""Runs the cases in real MindSpore, and writes them as the calls that an agent would send.

python -m tests.server.mindspore.recorder FOLDER DTYPE...
"""

import inspect
import json
import struct
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from probe_proto import codec
from probe_proto.call import MINDSPORE, Call, Site, Symbol, Tensor, leaves
from tests.server.mindspore.cases import CASES
from tests.server.mindspore.drawn import Dtype, T

SIZES = struct.Struct("<QQ")


def mapped(function, value):
    if type(value) in (list, tuple):
        return type(value)(mapped(function, item) for item in value)
    return function(value)


def read(folder):
    data, at = (folder / "calls").read_bytes(), 0
    while at < len(data):
        header, payload = SIZES.unpack_from(data, at)
        at += SIZES.size + header + payload
        yield codec.decode(data[at - payload - header : at - payload], data[at - payload : at])


class Recorder:
    def __init__(self):
        import mindspore as ms

        from probe_agent.mindspore.hooks.catalog import attributes_of

        self.ms, self.attributes = ms, attributes_of
        self.owners = {
            "Mint": ms.mint, "MintFunctional": ms.mint.nn.functional, "Functional": ms.ops,
            "Tensor": ms.Tensor,
        }  # fmt: skip
        ms.set_seed(0)
        ms.runtime.launch_blocking()
        ms.Tensor([1.0]) + ms.Tensor([1.0])  # Under NumPy 2 some other first operators fail.
        self.storages = 0

    def find(self, operator):
        family, name = operator.split(".")
        if family != "Primitive":
            return getattr(self.owners[family], name, None)
        ops = self.ms.ops
        homes = (ops, ops.auto_generate, ops.operations.nn_ops, ops.operations._inner_ops)
        return next((getattr(home, name) for home in homes if hasattr(home, name)), None)

    def signature(self, operator):
        """Return the parameters with their defaults, or None if Python does not know them."""
        try:
            parameters = inspect.signature(self.find(operator)).parameters.values()
        except ValueError:
            return None
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            return None
        return [[p.name, None if p.default is p.empty else repr(p.default)] for p in parameters]

    def wire(self, value):
        if isinstance(value, self.ms.Tensor):
            strides = [int(np.prod(value.shape[at + 1 :])) for at in range(value.ndim)]
            name, self.storages = str(value.dtype).lower(), self.storages + 1
            data = value.get_bytes() if name == "bfloat16" else value.asnumpy().tobytes()
            return Tensor(name, value.shape, tuple(strides), data, storage=self.storages)
        if isinstance(value, self.ms.Type):
            return Symbol("dtype", str(value).lower())
        if isinstance(value, slice):
            bounds = (value.start, value.stop, value.step)
            return Symbol(
                "slice", ":".join("" if bound is None else str(bound) for bound in bounds)
            )
        return Symbol("ellipsis", "") if value is ... else value

    def made(self, number, dtype, value):
        random = np.random.default_rng(number)

        def make(leaf):
            if isinstance(leaf, T):
                tensor = self.ms.Tensor(leaf.drawn(random, dtype))
                return self.ms.Parameter(tensor) if leaf.parameter else tensor
            return getattr(self.ms, leaf.name) if isinstance(leaf, Dtype) else leaf

        return mapped(make, value)

    def calls(self, number, dtype):
        """Yield the forward call, and the backward one if anything can be differentiated."""
        ms, (operator, args, kwargs) = self.ms, CASES[number]
        function, keys, attributes = self.find(operator), list(kwargs), {}
        spec = (args, tuple(kwargs.values()))
        if operator.startswith("Primitive."):
            function, keys, spec = function(**kwargs), [], (args, ())
            attributes = {key: mapped(self.wire, v) for key, v in self.attributes(function).items()}

        def run(values):
            return function(*values[0], **dict(zip(keys, values[1], strict=True)))

        def described(values):
            sent = mapped(self.wire, values)
            keywords = dict(zip(keys, sent[1], strict=True)) | attributes
            site = Site(api=f"{operator}.{number}", module=dtype)
            return Call(operator, site, args=sent[0], kwargs=keywords, framework=MINDSPORE)

        values = self.made(number, dtype, spec)
        call, tensors = described(values), [v for v in leaves(values) if isinstance(v, ms.Tensor)]
        result = mapped(self.wire, run(values))
        after = enumerate(map(self.wire, tensors))
        writes = {at: tensor for at, tensor in after if tensor.data != call.inputs[at].data}
        yield replace(call, result=result, writes=writes)

        outputs = [v for v in leaves(result) if isinstance(v, Tensor)]
        if not outputs or not any("float" in tensor.dtype for tensor in call.inputs):
            return
        if writes and "atch" not in operator:
            return
        yield self.backward(call, run, self.made(number, dtype, spec))

    def backward(self, call, run, values):
        ms, seen = self.ms, {}
        tensors = [v for v in leaves(values) if isinstance(v, ms.Tensor)]
        # The outputs after a norm's or a loss's first are only for MindSpore's own use.
        first_only = call.operator.endswith(("Norm", "WithLogits", "NLLLoss", "LSTM"))
        first_only |= call.operator.startswith("Primitive.Dropout")

        def loss(*inputs):
            remaining, random = iter(inputs), np.random.default_rng(0)
            seen["result"] = run(
                mapped(lambda v: next(remaining) if isinstance(v, ms.Tensor) else v, values)
            )
            outputs = [v for v in leaves(seen["result"]) if isinstance(v, ms.Tensor)]
            seen["incoming"], total = [], ms.Tensor(0.0)
            for at, output in enumerate(outputs):
                weights = None
                if "Float" in str(output.dtype) and not (at and first_only):
                    weights = ms.Tensor(np.array(random.uniform(-2, 2, output.shape), "float32"))
                    weights = weights.astype(output.dtype)
                    total = total + (output.float() * weights.float()).sum()
                seen["incoming"].append(weights)
            return total

        gradients = ms.grad(loss, tuple(range(len(tensors))))(*tensors)
        if all(weights is None for weights in seen["incoming"]):
            return None
        return replace(
            call,
            site=replace(call.site, backward=True),
            result=[self.wire(gradient) for gradient in leaves(gradients)],
            outputs=mapped(self.wire, seen["result"]),
            incoming=mapped(self.wire, seen["incoming"]),
        )


def main(folder, *dtypes):
    recorder, failures = Recorder(), {}
    with Path(folder, "calls").open("wb") as file:
        for dtype in dtypes:
            for number, case in enumerate(CASES):
                try:
                    for call in filter(None, recorder.calls(number, dtype)):
                        header, buffers = codec.encode(call)
                        payload = b"".join(buffers)
                        file.write(SIZES.pack(len(header), len(payload)) + header + payload)
                except Exception as error:
                    failures[f"{case.operator}.{number} {dtype}"] = str(error).strip()[:200]
    operators = {case.operator for case in CASES}
    signatures = {name: recorder.signature(name) for name in operators if recorder.find(name)}
    facts = {"failures": failures, "signatures": signatures, "version": recorder.ms.__version__}
    Path(folder, "facts.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    main(*sys.argv[1:])
