"""torchao's recipes on a layer of a pretrained decoder. Their kernels lie under subclasses."""

import os

import pytest

from tests.support.torchao_job import measure


@pytest.mark.skipif("PROBE_TEST_STACKS" not in os.environ, reason="PROBE_TEST_STACKS is not set")
def test_each_recipe_passes_whole_and_a_small_fault_in_scale_is_found(shared_server):
    outcomes, findings = measure(shared_server, layers=1, tokens=16, timeout=600)
    for recipe, (healthy, products, faulty_products, beside_the_fault) in outcomes.items():
        assert healthy.keys() == beside_the_fault.keys() == {"pass"}, recipe
        assert products == {"pass": 7} and faulty_products == {"error": 7}, recipe
    assert len(findings) == 4 and all("2% too large" in f["diagnosis"] for f in findings)
