"""The default budget on an unedited job: python -m benchmarks.left_on ../shared/cases/train.py

Each sampled step is paired with the two steps before it, which ran with no hook.
"""

import argparse
import json
import statistics

from benchmarks.measuring import serving, spread

SETTLED = 10  # Steps that count as start-up.


def first_steps(results):
    """Return the step in which each operator first got a verdict."""
    rows = (row for row in reversed(results.details()) if row["Status"] != "SKIP")
    return {row["Operator"]: int(row["Step"]) for row in rows}


def steady_state(server, script, size, steps):
    process, results = server.check(script, arguments=["--size", size, "--steps", steps])
    seconds = json.loads(process.stdout.splitlines()[-1])["seconds"]
    (rank,) = results.summary["ranks"]
    sampled = [s for first, last in rank["steps_sampled"] for s in range(first, last + 1)]
    late = [step for step in sampled if step >= SETTLED]
    usual = statistics.median(seconds[SETTLED:])
    print(f"{size}: {steps} steps of {usual:.3f} s; sampled {sampled}")
    pairs = [(seconds[step], seconds[step - 2 : step]) for step in late]
    ratios = [
        1 + sum(own - pick(before) for own, before in pairs) / (usual * (steps - SETTLED))
        for pick in (max, statistics.mean, min)
    ]
    print(f"  from step {SETTLED} on: {spread(ratios, digits=4)}")
    print(f"  mean over median step there: {statistics.mean(seconds[SETTLED:]) / usual:.4f}x")
    coverage = results.summary["coverage"]
    extra = sum(seconds[step] - usual for step in sampled if step)
    print(f"  sampled steps after the first took {extra:.2f} s more; {coverage}")
    return first_steps(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script")
    parser.add_argument("--steps", type=int, default=100)
    flags = parser.parse_args()
    with serving() as server:
        checked = steady_state(server, flags.script, "medium", flags.steps)
        every = first_steps(server.check(flags.script, "--coverage", "all")[1])
        print(
            f"  {len(every.keys() & checked)} of the {len(every)} operators that `all` finds were "
            f"checked, the last for the first time in step {max(checked.values())}"
        )
        steady_state(server, flags.script, "tiny", 5000)
        _, results = server.check(
            flags.script, arguments=["--fault", "starts_late", "--steps", 2000]
        )
        found = [(f["operator"], f["first_step"], f["count"]) for f in results.summary["findings"]]
        print(f"starts_late, as (operator, first step, calls): {found}")


if __name__ == "__main__":
    main()
