"""Compiled training under the agent: whether it is left alone, and whether faults are found.

python -m benchmarks.compiled clean|planted [--models MODEL...] [--dtypes DTYPE...] [--uncached]

The models are those of `tests/support/compiled_job.py`. Each first runs without the agent, so that
the agent finds cache entries that it did not make. With `--uncached` it sees them made instead.

- `clean` trains with each coverage, and compares with the run that has no agent.
- `planted` makes each generated kernel's floats 3% too large, one kernel in each step. Only the
  kernels' calls are taken. A kernel that is launched in several layers is wrong in all of them.
"""

import argparse
import json
import tempfile
import uuid
from collections import Counter, defaultdict
from itertools import product
from pathlib import Path

from benchmarks.measuring import serving
from tests.support import compiled_job
from tests.support.processes import BIN, run

UNCACHED = {"TORCHINDUCTOR_FX_GRAPH_CACHE": "0", "TORCHINDUCTOR_AUTOGRAD_CACHE": "0"}
ONLY_KERNELS = {"task": "tensor", "tensor": {"online_run_ut": True, "list": ["Compiled.cpp"]}}


def train(arguments, server=None, *flags, env=()):
    """Return what the job printed, and its results if it has a server."""
    name, command = uuid.uuid4().hex, ["-m", compiled_job.__name__, *arguments]
    if server is None:
        process = run("python", *command, timeout=3600)
    else:
        launch = ["--job-id", name, *flags, "--", BIN / "python", *command]
        process = server.launch(*launch, env=env, timeout=3600)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout), server and server.job(name)


def clean(server, job, steps, env):
    plain, _ = train([*job, steps])
    for coverage in "sample", "all":
        outcome, results = train([*job, steps], server, "--coverage", coverage, env=env)
        rows = [row for row in results.details() if row["Operator"].startswith("compiled.")]
        graphs = Counter(r["Status"] for r in rows if r["Operator"].startswith("compiled.graph"))
        kernels = Counter(row["Status"] for row in rows) - graphs
        print(
            f"{' '.join(job)}, {coverage}: status {results.summary['answer']['status']}, "
            f"errors in {results.blamed or 'nothing'}\n"
            f"  equal weights: {outcome['digest'] == plain['digest']}; "
            f"the same generated code: {outcome['generated'] == plain['generated']}; "
            f"{outcome['compilations']} compilations, and {plain['compilations']} with no agent; "
            f"{outcome['cache_misses']} cache misses\n"
            f"  outputs of graphs: {dict(graphs)}; of kernels: {dict(kernels)}",
            flush=True,
        )


def planted(server, job, env):
    """Return how many faults were planted, found, named rightly, and named with no other."""
    if not env:
        train([*job, 1])
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "config.json")).write_text(json.dumps(ONLY_KERNELS))
        outcome, results = train([*job, "plant"], server, "--config", config, env=env)
    blamed, counts = defaultdict(set), Counter()
    for row in results.details():
        if row["Status"] == "error":
            blamed[int(row["Step"])].add(row["Operator"].removeprefix("compiled."))
    assert not blamed[0], blamed[0]
    for step, name in enumerate(outcome["planted"], 1):
        named = blamed[step]
        counts.update(planted=1, found=bool(named), named=name in named, alone=named == {name})
        if named != {name}:
            print(f"  {name}: blamed {sorted(named) or 'nothing'}")
    print(f"{' '.join(job)}: {dict(counts)}", flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    models = list(compiled_job.MODELS)
    parser.add_argument("measure", choices=["clean", "planted"])
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--uncached", action="store_true")
    flags = parser.parse_args()
    env, total = UNCACHED if flags.uncached else {}, Counter()
    with serving() as server:
        for job in product(flags.models, flags.dtypes):
            if flags.measure == "clean":
                clean(server, job, flags.steps, env)
            else:
                total.update(planted(server, job, env))
    if total:
        print(f"in all: {dict(total)}")


if __name__ == "__main__":
    main()
