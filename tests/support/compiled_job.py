"""Trains a compiled model, and knows nothing of npu-probe: compiled_job.py MODEL DTYPE STEPS|plant

It prints JSON: a digest of its weights, and what it has compiled. With `plant` the weights stay as
they are, and each step after the first has one generated kernel's results 3% too large.
"""

import contextlib
import hashlib
import json
import re
import sys
from pathlib import Path

import torch
import transformers as hf
from torch._dynamo.utils import counters
from torch._inductor.codecache import PyCodeCache

from tests.support import models


def llama():
    shape = {**models._DECODER, "num_hidden_layers": 8, "num_key_value_heads": 2}
    return models._causal(hf.LlamaConfig(**shape))


def resnet():
    model, loss = models.MODELS["resnet"]()
    model.config.problem_type = "single_label_classification"  # Or its second step compiles again.
    return model, loss


MODELS = {
    "llama": llama,
    "gpt2": models.MODELS["gpt2"],
    "resnet": resnet,
}


def generated_kernels():
    """Yield each C++ kernel's module and name, and the positions of the floats that it writes."""
    for module in PyCodeCache.modules:
        text = Path(module.__file__).read_text()
        for name, types in re.findall(r"^(\w+) = async_compile.cpp_pybinding\((.*?)\]", text, re.M):
            kinds = re.findall(r"'(.*?)'", types)
            floats = ("float*", "double*", "at::BFloat16*", "at::Half*")
            yield module, name, [at for at, kind in enumerate(kinds) if kind in floats]


@contextlib.contextmanager
def planted(module, name, positions, factor=1.03):
    right = getattr(module, name)

    def wrong(*args):
        right(*args)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
            for at in positions:
                args[at].data.mul_(factor)

    setattr(module, name, wrong)
    try:
        yield
    finally:
        setattr(module, name, right)


def digest(tensors):
    data = (tensor.detach().flatten().view(torch.uint8).numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(b"".join(data)).hexdigest()


def main(name, precision, steps):
    hf.logging.set_verbosity_error()
    torch.manual_seed(0)
    (model, loss), dtype = MODELS[name](), getattr(torch, precision)
    compiled = torch.compile(model.to(dtype).train())
    plants = steps == "plant"
    optimizer = torch.optim.SGD(model.parameters(), 0.0 if plants else 0.05)

    def step():
        optimizer.zero_grad()
        loss(compiled, dtype).backward()
        optimizer.step()

    for _ in range(1 if plants else int(steps)):
        step()
    faults = [kernel for kernel in generated_kernels() if kernel[2]] if plants else []
    for fault in faults:
        with planted(*fault):
            step()
    outcome = {
        "digest": digest(model.state_dict().values()),
        "compilations": counters["stats"]["unique_graphs"],
        "generated": sorted(module.key for module in PyCodeCache.modules),
        "cache_misses": counters["inductor"]["fxgraph_cache_miss"],
        "planted": [name for _, name, _ in faults],
    }
    print(json.dumps(outcome))


if __name__ == "__main__":
    main(*sys.argv[1:])
