"""The time to name a bad card, by the share of its products that it corrupts.

Two ranks train a small network under the default budget, and rank 1 flips one bit in that share of
its products. Times run from the first step to the server's line on the terminal.

    python -m benchmarks.bad_card [--shares 1 0.1 0.01 0.003] [--runs 5] [--seconds 90]
"""

import argparse
import json
import math
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.measuring import serving
from tests.support import bad_card_job
from tests.support.processes import BIN, free_port

_LINES = {"first error": "first error in", "card named": "suspect device: "}


def measure(server, share, seed, seconds):
    """Return each figure of one run. A time is infinite if the job ended first."""
    name, seen, before = f"{share}-{seed}", {}, len(server.output)
    end = server.folder.parent / f"end-{name}"
    launcher = [BIN / "torchrun", "--nproc-per-node", 2, "--master-port", free_port()]
    job = ["-m", bad_card_job.__name__, "--until", end, "--seconds", seconds]
    job += ["--share", share, "--seed", seed]
    with ThreadPoolExecutor() as threads:
        running = threads.submit(
            server.launch, "--job-id", name, "--", *launcher, *job, timeout=None
        )
        while not running.done() and not end.exists():
            output = server.output[before:]
            for column, line in _LINES.items():
                if line in output:
                    seen.setdefault(column, time.time())
            if "card named" in seen:
                end.touch()
            time.sleep(0.05)
    process = running.result()
    assert process.returncode == 0, process.stderr
    times, summary = json.loads(process.stdout), server.job(name).summary
    assert [suspect["rank"] for suspect in summary["suspect_devices"]] in ([], [1])
    figures = {column: seen.get(column, math.inf) - times["began"] for column in _LINES}
    return figures | {"agent's time a rank": summary["coverage"]["agent_seconds"] / 2}


def cell(values, most):
    low, middle, high = (
        f"{value:.1f}" if value < math.inf else f"over {most:g}"
        for value in (min(values), statistics.median_low(values), max(values))
    )
    return f"{middle} s ({low} to {high})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--shares", type=float, nargs="+", default=[1, 0.1, 0.01, 0.003])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=90, help="after which a run is given up")
    options = parser.parse_args()
    print("| Products corrupted | Runs named | First error | Card named | Agent's time a rank |")
    print("|---|---|---|---|---|")
    with serving() as server:
        for share in options.shares:
            runs = [measure(server, share, seed, options.seconds) for seed in range(options.runs)]
            named = sum(run["card named"] < math.inf for run in runs)
            cells = [cell([run[key] for run in runs], options.seconds) for key in runs[0]]
            print(
                f"| {100 * share:g}% | {named} of {len(runs)} | {' | '.join(cells)} |", flush=True
            )


if __name__ == "__main__":
    main()
