"""Three steps of a tiny model whose `tanh` is 10% too large.

Given a word, it stops in the middle of step 1 until it reads a line.
"""

import sys
import warnings

import torch

library = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    library.impl("tanh", lambda x: torch.tanh(x, out=torch.empty_like(x)).mul_(1.1), "CPU")

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(3):
    loss = model(torch.linspace(-1, 1, 32).view(8, 4)).square().mean()
    if step == 1 and sys.argv[1:]:
        input()
    loss.backward()
    optimizer.step()
