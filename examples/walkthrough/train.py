"""Learns which token follows which. It knows nothing of the checker."""

import torch
from torch import nn

TOKENS = 60


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, 64)
        self.hidden = nn.Sequential(nn.Linear(64, 128), nn.SiLU(), nn.Linear(128, 64))
        self.head = nn.Linear(64, TOKENS, bias=False)

    def forward(self, tokens):
        return self.head(self.hidden(self.embedding(tokens)))


torch.manual_seed(0)
model, following = Model(), torch.randperm(TOKENS)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for step in range(121):
    tokens = torch.randint(TOKENS, (64,))
    loss = nn.functional.cross_entropy(model(tokens), following[tokens])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 40 == 0:
        print(f"step {step} loss {loss.item():.3f}")
