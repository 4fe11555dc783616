"""The watch's records, as a real agent in this process leaves them in a shared folder."""

import math
from contextlib import contextmanager

import pytest
import torch

from probe_agent import Agent
from tests.support.poisoned import Network, at, nan, train
from tests.support.watch_records import Watched, watched


@pytest.fixture
def watching(tmp_path):
    @contextmanager
    def run(**options):
        records, folder = Watched(), tmp_path / str(len(list(tmp_path.iterdir())))
        with Agent(nfs_path=folder, **options):
            yield records
        vars(records).update(vars(watched(folder)[0]))
        assert not records.gaps

    return run


def test_each_step_has_its_loss_and_gradient_norm_and_the_weights_do_not_change(watching):
    norms, plain = [], Network()
    optimizer = torch.optim.SGD(plain.parameters(), 0.01)
    optimizer.register_step_pre_hook(
        lambda *_: norms.append(torch.nn.utils.get_total_norm(p.grad for p in plain.parameters()))
    )
    losses = train(plain, 40, optimizer=optimizer)
    with watching() as records:
        train(model := Network(), 40)
    assert [each.step for each in records.readings] == list(range(40))
    assert [each.loss for each in records.readings] == [loss.item() for loss in losses]
    assert [each.gradient_norm for each in records.readings] == pytest.approx(
        [norm.item() for norm in norms], rel=1e-5
    )
    assert not (records.anomalies or records.unwatched or records.partly)
    assert all(map(torch.equal, model.parameters(), plain.parameters()))
    assert not any(parameter._backward_hooks for parameter in model.parameters())


@pytest.mark.parametrize(
    ("coverage", "where", "expected"),
    [
        ("sample", "in_forward", ("forward", "layers.1", "output")),
        ("sample", "in_backward", ("backward", "layers.1", "input_gradient")),
        ("all", "in_forward", ("forward", "layers.1", "intermediate")),
        ("all", "in_backward", ("backward", "layers.1", "intermediate_gradient")),
    ],
)
def test_a_nan_is_placed_and_a_job_that_stays_nan_sends_little(watching, coverage, where, expected):
    model = Network()
    with watching(coverage=coverage) as records:
        train(model, 12, at(3, model.layers[1], where, nan))
    assert records.first == (3, "non_finite", *expected)
    assert [each.step for each in records.anomalies] == [3, 4, 5]
    assert math.isnan(records.readings[-1].loss)
