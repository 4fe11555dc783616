"""Runs `parallel_stacks.py` with and without `probe-agent`, and reads back each of its runs."""

import json
import uuid
from typing import NamedTuple

from tests.cann.build import ROOT
from tests.stacks import parallel_stacks
from tests.support.processes import BIN, first_on_path, run


class Outcome(NamedTuple):
    has_same_weights: bool
    rows: list  # Each with its "Rank".

    def collectives(self, *statuses):
        rows = (row for row in self.rows if row["Operator"].startswith("c10d."))
        return [row for row in rows if not statuses or row["Status"] in statuses]

    @property
    def alarms(self):
        """The operators and ranks of its warnings and errors."""
        failed = (row for row in self.rows if row["Status"] in ("warning", "error"))
        return {(row["Operator"].removesuffix(".default"), row["Rank"]) for row in failed}


def play(server, folder, ranks, runs, compiles=False):
    """Return the job's summary, and an `Outcome` for each run. `folder` has the stacks."""
    command = "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks
    command += "-m", parallel_stacks.__name__, *runs
    # megatron-core compiles its small fusions, which takes most of a short job's time.
    env = {**first_on_path(folder), "TORCH_COMPILE_DISABLE": str(int(not compiles))}
    options, name = {"env": env, "cwd": ROOT, "timeout": 3000}, uuid.uuid4().hex
    flags = "--job-id", name, "--coverage", "all"
    checked = server.launch(*flags, "--", BIN / "torchrun", *command, **options)
    assert checked.returncode == 0, checked.stderr
    unchecked = run("torchrun", *command, **options)
    assert unchecked.returncode == 0, unchecked.stderr
    digests = json.loads(checked.stdout), json.loads(unchecked.stdout)
    results = server.job(name)
    outcomes = [
        Outcome(all(a[each] == b[each] for a, b in zip(*digests, strict=True)), []) for each in runs
    ]
    for rank in range(ranks):
        for row in results.details(rank):
            outcomes[int(row["Step"]) // parallel_stacks.STEPS].rows.append({**row, "Rank": rank})
    return results.summary, dict(zip(runs, outcomes, strict=True))
