import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from probe_agent.pytorch.hooks.module_hooks import UpdateHook

TANH = "aten.tanh.default"


def hooks():
    return torch._C._len_torch_dispatch_stack() + torch._C._len_torch_function_stack()


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(2, 2), nn.Tanh())


def loss(model):
    return model(torch.ones(2)).sum()


def test_only_chosen_steps_have_hooks(checked, model):
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []
    with checked(steps="1,3") as agent:
        for _ in range(5):
            loss(model).backward()
            seen.append(hooks())
            optimizer.step()
    assert seen == [0, 2, 0, 2, 0]
    assert agent.results.steps_of(TANH) == [1, 3]
    assert agent.results.steps_of("aten.add_.Tensor").count(3) == 4  # Two gradients, two updates.
    assert agent.results.summary["ranks"][0]["steps_sampled"] == [[1, 1], [3, 3]]
    assert nn.Module.__call__ is nn.Module._wrapped_call_impl


def test_the_agent_may_end_inside_an_update_that_has_further_hooks(checked):
    weight, updates = torch.ones(2, requires_grad=True), []
    optimizer = torch.optim.SGD([weight], 0.1)
    with checked(steps="1"), register_optimizer_step_post_hook(lambda *_: updates.append(1)):
        for _ in range(4):
            weight.tanh().sum().backward()
            optimizer.step()
    assert len(updates) == 4


def test_an_update_hook_may_remove_itself_and_others():
    ran = []
    first = UpdateHook(lambda _: [hook.remove() for hook in (first, second)])
    second = UpdateHook(lambda _: None)
    with register_optimizer_step_post_hook(lambda *_: ran.append(1)):
        torch.optim.SGD([torch.ones(2)], 0.1).step()
    assert ran == [1] and not UpdateHook.installed


def test_accumulation_and_several_optimizers_make_one_step(checked, model):
    optimizers = [torch.optim.SGD([weight], 0.1) for weight in model.parameters()]
    with checked() as agent:
        for _ in range(2):
            loss(model).backward()
            loss(model).backward()
            for optimizer in optimizers:
                optimizer.step()
                model[0].weight.norm()
    assert agent.results.steps_of(TANH) == [0, 0, 1, 1]
    assert agent.results.steps_of("aten.linalg_vector_norm.default") == [0, 0, 1, 1]


def test_a_skipped_update_ends_a_step(checked, model):
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
    original = torch.amp.GradScaler.step
    with checked(steps=[2]) as agent:
        for factor in (torch.inf, torch.inf, 1, 1):
            scaler.scale(loss(model) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert agent.results.steps_of(TANH) == [2]
    assert agent.results.summary["counts"]["skip"] == agent.results.summary["counts"]["error"] == 0
    assert torch.amp.GradScaler.step is original


@pytest.mark.parametrize(
    ("steps", "expected"), [(None, [0, 1, 2, 3, 4]), ("2", [2]), ("0,3", [0, 3])]
)
def test_a_job_without_modules(checked, steps, expected):
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    with checked(steps=steps) as agent:
        for _ in range(5):
            weight.tanh().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert agent.results.steps_of(TANH) == expected
    assert hooks() == 0


def test_explicit_steps_replace_the_counting(checked, model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with checked() as agent:
        for updates in (1, 3, 0, 1):
            for _ in range(updates):
                loss(model).backward()
                optimizer.step()
            agent.step()
    assert agent.results.steps_of(TANH) == [0, 1, 1, 1, 3]
    assert agent.results.summary["ranks"][0]["steps_sampled"] == [[0, 1], [3, 3]]


def test_a_job_without_an_optimizer_is_step_0(checked, model):
    with checked() as agent:
        for _ in range(3):
            loss(model).backward()
    assert agent.results.steps_of(TANH) == [0, 0, 0]
