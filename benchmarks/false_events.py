"""How often a healthy job gets an event or a suspect device.

python -m benchmarks.false_events [--jobs JOB...] [--steps 1000] [--seeds 1] [--budget 5]

The jobs are those of `healthy_jobs.py`, unedited, against a real server. Their steps are so short
that the default budget would pay for little but the loss. A larger one has the gradients read in
every step too, and so gives a false event every chance.
"""

import argparse
import sys
import uuid
from collections import Counter

from benchmarks import healthy_jobs
from benchmarks.measuring import serving
from tests.support.processes import free_port

LONGEST_JOB_SECONDS = 3600


def summary_of(server, job, steps, seed, budget):
    name, command = uuid.uuid4().hex, [sys.executable]
    if job == healthy_jobs.two_ranks.__name__:
        command += ["-m", "torch.distributed.run", "--nproc-per-node", 2]
        command += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    command += ["-m", healthy_jobs.__name__, job, steps, seed]
    flags = "--job-id", name, "--budget", budget
    process = server.launch(*flags, "--", *command, timeout=LONGEST_JOB_SECONDS)
    assert not process.returncode, process.stderr
    return server.job(name).summary


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    jobs = list(healthy_jobs.JOBS)
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--budget", default="5")
    flags, total = parser.parse_args(), Counter()
    with serving() as server:
        for job, seed in ((job, seed) for job in flags.jobs for seed in range(flags.seeds)):
            summary = summary_of(server, job, flags.steps, seed, flags.budget)
            ranks = summary["watch"]["ranks"].values()
            found = Counter(event["kind"] for event in summary["events"])
            found.update(suspects=len(summary["suspect_devices"]), steps=flags.steps * len(ranks))
            total += found
            print(
                f"{job}, seed {seed}: {found['non_finite']} non-finite, {found['spike']} spikes, "
                f"{found['suspects']} suspects, in {sum(rank['watched'] for rank in ranks)} "
                f"watched steps, with {summary['counts']['pass']} calls passed",
                flush=True,
            )
            for event in summary["events"]:
                print(f"  {event['message']}")
            for rank in ranks:
                for reason, steps in (rank["unwatched"] | rank["partly"]).items():
                    print(f"  {steps} steps: {reason}")
    print(
        f"In {total['steps']:,} steps of all ranks: {total['non_finite']} non-finite events, "
        f"{total['suspects']} suspects, and {total['spike']} spikes, which is "
        f"{1000 * total['spike'] / total['steps']:.2f} in 1,000 steps."
    )


if __name__ == "__main__":
    main()
