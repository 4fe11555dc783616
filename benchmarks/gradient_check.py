"""The gradient check over PyTorch's OpInfo samples: what it finds, and what it leaves open.

    python -m benchmarks.gradient_check [--samples N] [--dtypes float32,bfloat16] [NAME...]

Each sample runs under the agent's hooks, and its gradient checks are judged in this process. An
error that a kernel of the same sample explains is left out, as the server leaves it out.
"""

import argparse
import contextlib
import itertools
import time
import warnings
from collections import Counter, defaultdict
from functools import partial

import torch

from benchmarks.scorecard import opinfo
from probe_proto.call import leaves
from probe_server.verdict.outcome import Status, worst
from tests.support.recorder import record, record_gradient_checks, rows_of, status_of


def samples(entry, dtype, most):
    if not (entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")):
        return []
    torch.manual_seed(0)
    with contextlib.suppress(Exception):  # Some need a package or a device that is not here.
        found = list(itertools.islice(entry.sample_inputs("cpu", dtype, True), 200))
        return found[:: -(-len(found) // most) or 1]
    return []


def differentiate(entry, sample):
    torch.manual_seed(1)
    with contextlib.suppress(Exception):
        result = entry(sample.input, *sample.args, **sample.kwargs)
        outputs = [t for t in leaves(result) if isinstance(t, torch.Tensor) and t.requires_grad]
        torch.autograd.backward(outputs, [torch.randn_like(output) for output in outputs])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--samples", type=int, default=8, help="of each operator and dtype")
    parser.add_argument("--dtypes", default="float32,bfloat16")
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    counts, apis, notes, seconds = Counter(), set(), defaultdict(list), 0.0
    entries = [entry for entry in opinfo.entries() if entry.name in (options.names or [entry.name])]
    for entry, dtype in itertools.product(entries, options.dtypes.split(",")):
        for sample in samples(entry, getattr(torch, dtype), options.samples):
            run = partial(differentiate, entry, sample)
            for call in record_gradient_checks(run):
                began = time.process_time()
                rows = rows_of(call)
                seconds += time.process_time() - began
                row = next(r for r in rows if r.status is worst(each.status for each in rows))
                word = row.status.value
                if row.may_be_a_kernels and {"error", "warning"} & set(map(status_of, record(run))):
                    word = "explained by a kernel"
                counts[word] += 1
                apis.add(call.operator)
                if word == Status.ERROR:
                    print(f"error: {call.operator} {dtype} {sample.summary()}\n  {row.message}")
                elif word != Status.PASS:
                    notes[row.message if word == Status.SKIP else word].append(call.operator)
    for reason, names in notes.items():
        print(f"{len(names):5} {reason}: {', '.join(dict.fromkeys(names))}")
    print(f"{counts.total():,} checks of {len(apis)} APIs in {seconds:.0f} s: {dict(counts)}")


if __name__ == "__main__":
    main()
