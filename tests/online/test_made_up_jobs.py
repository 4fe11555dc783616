"""Jobs made up from threads, children, guards, ranks, endings and coverage, with a lasting fault.

Each must end as it does alone, and never with an all-clear. Every ingredient is in some recipe.
`PROBE_TEST_RECIPES=100` tries more of them.
"""

import json
import os
import random
import sys
import uuid

import pytest

from tests.online import made_up_job as job
from tests.support.processes import run

RANKS = {
    "alone": {},
    "second": {"RANK": "1"},
    "inherited": {"RANK_ID": "3"},
    "mpi": {"PMI_RANK": "2"},
}
COVERAGES = {"kernels": [], "apis": ["--unit", "api"], "first_steps": ["--steps", "0-1"]}
INGREDIENTS = {
    "place": job.PLACES,
    "children": job.CHILDREN,
    "guard": job.GUARDS,
    "ending": job.ENDINGS,
    "rank": RANKS,
    "coverage": COVERAGES,
}
PLAIN = {name: next(iter(choices)) for name, choices in INGREDIENTS.items()}


def recipes(count):
    dice, columns = random.Random(0), {}
    for name, choices in INGREDIENTS.items():
        columns[name] = dice.sample((list(choices) * count)[:count], count)
    # Other endings are gaps in themselves, and would hide a place that goes unseen.
    drawn = [{name: column[row] for name, column in columns.items()} for row in range(count)]
    return [
        {**recipe, "ending": "returns"} if row % 2 else recipe for row, recipe in enumerate(drawn)
    ]


def status(summary):
    return summary["answer"]["status"]


@pytest.mark.parametrize(
    "recipe",
    recipes(int(os.environ.get("PROBE_TEST_RECIPES", 10))),
    ids=lambda recipe: "-".join(recipe.values()),
)
def test_it_ends_as_it_does_alone_and_is_never_cleared(shared_server, recipe):
    command = [job.__file__, json.dumps({**recipe, "healthy": False})]
    name, env = uuid.uuid4().hex, RANKS[recipe["rank"]]
    flags = ["--job-id", name, "--coverage", "all", *COVERAGES[recipe["coverage"]]]
    checked = shared_server.launch(*flags, "--", sys.executable, *command, env=env)
    alone = run("python", *command, env=env)
    assert (checked.returncode, checked.stdout) == (alone.returncode, alone.stdout), checked.stderr
    assert alone.stdout.startswith("0x")
    assert status(shared_server.job(name).summary) in (1, 3)


def test_a_healthy_plain_job_is_cleared(serve):
    server = serve("--rank-list", "0")
    recipe = json.dumps({**PLAIN, "children": "loader", "healthy": True})
    process = server.launch("--coverage", "all", "--", sys.executable, job.__file__, recipe)
    assert (process.returncode, server.wait(), status(server.summary)) == (0, 0, 0), server.output
