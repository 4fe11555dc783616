"""Checks DeepSpeed's ZeRO and megatron-core on gloo: clean runs, and one with a fault in each.

    python -m benchmarks.parallel_stacks FOLDER [--ranks 2 4] [--compiled]

`scripts/setup-stacks` fills the folder. The exit status is 1 if any line is not as it should be.
"""

import argparse
import sys

from benchmarks.measuring import serving
from tests.stacks import parallel_runs

# Each stack, and the operator that gets the fault.
OPERATORS = {
    "zero1": "allreduce_",
    "zero2": "allreduce_",
    "zero3": "_reduce_scatter_base_",
    "megatron_data": "allreduce_",
    "megatron_tensor": "allreduce_",
    "megatron_pipeline": "allreduce_",
}


def report(ranks, run, outcome):
    """Print a run's line, and return whether it is as it should be."""
    operator = run.split(":")[2:]
    counts = [len(outcome.collectives(status)) for status in ("pass", "SKIP", "error")]
    blamed = {alarm for alarm in outcome.alarms if not alarm[0].startswith("replica.")}
    if operator:
        is_right = blamed == {(f"c10d.{operator[0]}", ranks - 1)}
    else:
        is_right = not outcome.alarms and counts[0] > 0 and not counts[1]
    is_right &= outcome.has_same_weights
    cells = ranks, run, len(outcome.rows), *counts, outcome.has_same_weights, sorted(outcome.alarms)
    print("|", " | ".join(map(str, [*cells, "yes" if is_right else "NO"])), "|", flush=True)
    return is_right


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4], choices=[2, 4])
    parser.add_argument("--compiled", action="store_true", help="let megatron-core compile")
    options = parser.parse_args()
    runs = [f"{stack}:{dtype}" for stack in OPERATORS for dtype in ("float32", "bfloat16")]
    runs += [f"{stack}:bfloat16:{operator}" for stack, operator in OPERATORS.items()]
    print("| Ranks | Run | Rows | Collectives: pass | SKIP | error | Same weights | Alarms | OK |")
    is_right = True
    with serving() as server:
        for ranks in options.ranks:
            summary, outcomes = parallel_runs.play(
                server, options.folder, ranks, runs, options.compiled
            )
            for run, outcome in outcomes.items():
                is_right &= report(ranks, run, outcome)
            print("Gaps:", summary["gaps"], "Skips:", summary["reasons"]["skip"])
            is_right &= not summary["gaps"]
    sys.exit(0 if is_right else 1)


if __name__ == "__main__":
    main()
