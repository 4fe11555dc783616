"""The hooks go in and out inside the job's own `with` blocks, which must not notice."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.agent.pytorch import nested_guards


def test_hooks_go_in_and_out_anywhere_among_guards_and_modes():
    nested_guards.check_the_modes(range(100))


def test_a_serving_loop_outlasts_changes_of_coverage_inside_inference_mode(checked):
    model, x = torch.nn.Linear(2, 2), torch.ones(2, 2)
    expected = model(x).tolist()
    with checked() as agent:
        for coverage in ("off", "all", "off", "all"):
            with torch.inference_mode():
                agent.adjust(coverage=coverage)
                assert model(x).tolist() == expected
            x.exp()
    assert agent.complete
    assert len(agent.results.steps_of("aten.exp.default")) == 2
    assert len(agent.results.steps_of("aten.addmm.default")) == 2


def test_a_default_device_outlasts_the_hooks(checked):
    with checked(steps=[1, 3]) as agent:
        torch.set_default_device("meta")
        try:
            agent.step()
            with torch.device("cpu"):
                torch.ones(1).exp()
                agent.step()
            assert torch.ones(1).is_meta
            agent.step()
        finally:
            torch.set_default_device(None)
        torch.ones(1).exp()
    assert agent.results.steps_of("aten.exp.default") == [1, 3]


@pytest.mark.parametrize("first", ["all", "off"])
def test_hooks_may_come_or_go_between_a_checkpoint_and_its_backward(checked, first):
    """Under a dispatch mode, a product with a batch of one saves other tensors."""
    x, weight = torch.ones(3, 2, 4, requires_grad=True), torch.ones(1, 4, 4)
    with checked(first) as agent:
        out = checkpoint(lambda x: (x @ weight).sin(), x, use_reentrant=False)
        agent.adjust(coverage="off" if first == "all" else "all")
        out.sum().backward()
    torch.testing.assert_close(x.grad, torch.full_like(x, 4 * math.cos(4)))
