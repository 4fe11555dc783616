"""PyTorch's OpInfo samples: forward, backward, with `out=` and in place.

Run as a program, it is an ordinary job for `probe-agent`: python -m benchmarks.scorecard.opinfo
"""

import contextlib
import itertools
import sys
import warnings

import torch

from probe_proto.call import leaves, map_leaves

DTYPES = ("float32", "bfloat16")


def entries():
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def runs(entry, dtype, most):
    """Yield a function for each of up to `most` samples, spread evenly over those it has."""
    dtype = getattr(torch, dtype)
    if dtype not in entry.supported_dtypes("cpu"):
        return
    differentiable = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    try:
        samples = list(itertools.islice(entry.sample_inputs("cpu", dtype, differentiable), 200))
    except Exception:  # Some need a package or a device that is not here.
        return
    for sample in samples[:: -(-len(samples) // most) or 1]:
        yield lambda sample=sample: _run(entry, sample)


def _run(entry, sample):
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = entry(sample.input, *sample.args, **sample.kwargs)
        outputs = [t for t in leaves(result) if isinstance(t, torch.Tensor) and t.requires_grad]
        torch.autograd.backward(outputs, [torch.randn_like(output) for output in outputs])
        with torch.no_grad():
            if entry.supports_out:
                out = map_leaves(
                    torch.zeros_like, result if torch.is_tensor(result) else tuple(result)
                )
                entry(sample.input, *sample.args, **sample.kwargs, out=out)
            if entry.inplace_variant and not sample.broadcasts_input:
                entry.inplace_variant(sample.input.clone(), *sample.args, **sample.kwargs)


if __name__ == "__main__":
    for entry, dtype in itertools.product(entries(), DTYPES):
        for run in runs(entry, dtype, most=int(sys.argv[1]) if sys.argv[1:] else 3):
            run()
