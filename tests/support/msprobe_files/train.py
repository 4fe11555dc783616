"""One step of a small decoder under msprobe: python train.py CONFIG [FACTOR OF QKV'S WEIGHT]"""

import sys

import torch
from msprobe.pytorch import PrecisionDebugger
from torch import nn
from torch.nn import functional


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb, self.norm = nn.Embedding(12, 6), nn.LayerNorm(6)
        self.qkv, self.head = nn.Linear(6, 18), nn.Linear(6, 12)

    def forward(self, ids, future):
        x = self.emb(ids)
        query, key, value = self.qkv(self.norm(x)).chunk(3, -1)
        scores = (torch.matmul(query, key.mT) * 0.4).masked_fill(future, -torch.inf)
        x = x + torch.matmul(functional.softmax(scores, -1), value)
        return self.head(functional.dropout(functional.silu(x.bfloat16()).float(), 0.2))


def unusual_arguments(logits):
    """Make calls with slices, an ellipsis, an empty tensor, a size, a write and two outputs."""
    logits[..., 1::3].reshape(logits.shape[:1] + (-1,)).clone().add_(2)  # noqa: RUF005
    logits[:0].sum()
    torch.topk(logits, 2)


if __name__ == "__main__":
    torch.manual_seed(0)
    debugger, model = PrecisionDebugger(config_path=sys.argv[1]), Decoder()
    model.qkv.weight.data *= float(sys.argv[2]) if sys.argv[2:] else 1
    ids, future = torch.randint(12, (3, 5)), torch.ones(5, 5).triu(1).bool()
    debugger.start(model=model)
    logits = model(ids, future)
    unusual_arguments(logits)
    functional.cross_entropy(logits.flatten(0, 1), ids.flatten()).backward()
    debugger.stop()
    debugger.step()
