import pytest
import torch

from probe_agent.pytorch import fallback


def doubling(module, inputs):
    return lambda *args: [result * 2 for result in module(*args)]


@pytest.mark.parametrize(
    ("name", "results", "said"),
    [
        ("compiled.graph_1.backward", [4, 3], "leaves graph_1 uncompiled"),
        ("compiled.cpp_fused_add_0", [2, 3], "leaves every graph uncompiled"),
        ("compiled.graph_7", [4, 6], "changed nothing"),
    ],
)
def test_the_graph_named_runs_without_its_backend(name, results, said, capfd):
    torch.compiler.reset()
    with fallback.replacing([name]):
        functions = lambda x: x + 1, lambda x: x + 2
        found = [torch.compile(f, backend=doubling)(torch.ones(())).item() for f in functions]
    assert found == results and said in capfd.readouterr().err
    assert torch.compile(lambda x: x + 3, backend=doubling)(torch.ones(())).item() == 8
