"""Jobs with nothing planted: models from transformers, and the real faults of PyTorch's CPU."""

import re

import pytest

from examples import pytorch_cpu_faults
from tests.support import models
from tests.support.processes import run

MODELS = ("llama", "gpt2", "resnet")


def test_clean_training_is_clean_and_unchanged(shared_server):
    plain = run("python", models.__file__, *MODELS).stdout.splitlines(keepends=True)
    process, results = shared_server.check(models.__file__, "--coverage", "all", arguments=MODELS)
    assert process.stdout == "".join(plain) and len(plain) == len(MODELS)
    rows = results.details()
    assert {row["Status"] for row in rows} == {"pass"}
    assert all(float(value) == float(value) for row in rows for value in [*row.values()][4:21])
    sources = {row["Source"].partition(":")[0] for row in rows if ".backward." in row["API Name"]}
    assert sources >= {f"modeling_{name}.py" for name in MODELS}

    whole = "--coverage", "all", "--unit", "api"
    process, results = shared_server.check(models.__file__, *whole, arguments=["llama"])
    assert process.stdout == plain[0]
    assert {row["Status"] for row in results.details()} == {"pass"}
    linear = next(row for row in results.results() if row["API name"] == "Functional.linear.0")
    assert linear["Forward Test Success"] == linear["Backward Test Success"] == "pass"
    assert linear["Module"] == "model.layers.0.self_attn.q_proj"


def test_the_default_coverage_finds_the_real_faults_that_this_release_has(shared_server):
    process, results = shared_server.check(pytorch_cpu_faults.__file__)
    lines = re.findall(r"(\w+): (\S+), and should be (\S+)", process.stdout)
    assert len(lines) == len(pytorch_cpu_faults.FAULTS)
    wrong = {
        operator
        for operator, actual, right in lines
        if float(actual) != pytest.approx(float(right), abs=0.01, rel=0.01)
    }
    assert {operator.split(".")[1] for operator in results.blamed} == wrong
