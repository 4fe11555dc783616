import pytest

from tests.support.processes import script

TRAINING = """
    import hashlib, os, sys, torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.SiLU())
    optimizer = torch.optim.AdamW(model.parameters())

    def train(steps):
        for _ in range(steps):
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    def report():
        print(hashlib.sha256(next(model.parameters()).detach().numpy().tobytes()).hexdigest())
"""


@pytest.fixture
def job(tmp_path):
    """Return a function that writes a training script which ends with the given lines."""

    def write(*lines):
        body = "".join(f"    {line}\n" for line in lines or ("train(3)", "report()"))
        return script(tmp_path, TRAINING + body)

    return write
