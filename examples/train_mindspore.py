"""An ordinary MindSpore job, which needs no edit to be checked:

    probe-agent --server HOST --tls-path tls -- python examples/train_mindspore.py

On a CPU the check finds a real fault: `mint.tanh` of 5.0 gives 1.0000098.
"""

import mindspore as ms
import numpy as np
from mindspore import mint, nn

ms.Tensor([1.0]) + ms.Tensor([1.0])  # Under NumPy 2, any other first operator may raise.


class Regressor(nn.Cell):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Dense(4, 32)
        self.drop = nn.Dropout(p=0.1)
        self.out = nn.Dense(32, 1)

    def construct(self, x):
        return self.out(self.drop(mint.tanh(self.hidden(x))))


def loss_of(x, target):
    return mint.mean(mint.square(model(x) - target))


ms.set_seed(0)
random = np.random.default_rng(0)
model = Regressor().set_train()
optimizer = nn.SGD(model.trainable_params(), learning_rate=0.01)
differentiate = ms.value_and_grad(loss_of, None, model.trainable_params())

for step in range(4):
    x = random.normal(0, 4, (16, 4)).astype(np.float32)
    loss, gradients = differentiate(ms.Tensor(x), ms.Tensor(np.sin(x[:, :1])))
    optimizer(gradients)
    print(f"step {step}: loss {float(loss)!r}")
