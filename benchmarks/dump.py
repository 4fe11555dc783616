"""What a dump costs: CPU time of a dumped training step, over that of a plain one.

    python benchmarks/dump.py [--msprobe DIR]    # DIR: pip install --target DIR mindstudio-probe
    python benchmarks/dump.py --calls            # time and memory, by the number of calls

Each tool has a process of its own, since msprobe patches torch for good. They take turns step by
step, so that a change in the machine's load reaches all alike.
"""

import argparse
import importlib
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

import torch
from torch import nn
from torch.nn import functional

TASKS = ("statistics", "tensor")
PLAIN, WARM_UP, ROUNDS = "plain", 2, 15
WIDTH, HEADS, LAYERS, WORDS, BATCH, TOKENS = 128, 4, 2, 512, 4, 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).view(BATCH, TOKENS, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        scores = torch.matmul(q, k.transpose(-1, -2)) * (WIDTH // HEADS) ** -0.5
        future = torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1)
        weights = functional.softmax(scores.masked_fill(future, float("-inf")), dim=-1)
        x = x + self.out(torch.matmul(weights, v).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.second(x))))


def blocks():
    """Few calls, on large tensors."""
    layers = [Block() for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers, nn.Linear(WIDTH, WORDS))
    return model, lambda ids: functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())


def llama():
    """Many calls, on smaller ones."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=WORDS, hidden_size=WIDTH, intermediate_size=3 * WIDTH, use_cache=False,
        num_hidden_layers=LAYERS, num_attention_heads=HEADS,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config)
    return model, lambda ids: model(input_ids=ids, labels=ids).loss


MODELS = {"blocks": blocks, "llama": llama}


def serve_steps(package, name, task, level, folder):
    """Take a step for each line of input, and answer with its CPU time."""
    answers, sys.stdout = os.fdopen(os.dup(1), "w"), sys.stderr
    os.dup2(2, 1)
    model, loss = MODELS[name]()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    debugger = None
    if package != PLAIN:
        interface = importlib.import_module(f"{package}.pytorch")
        debugger = interface.PrecisionDebugger(task=task, dump_path=folder, level=level)
    for _ in sys.stdin:
        words = torch.randint(WORDS, (BATCH, TOKENS))
        began = time.process_time()
        if debugger:
            debugger.start(model)
        loss(words).backward()
        if debugger:
            debugger.stop()
            debugger.step()
        spent = time.process_time() - began
        optimizer.step()
        optimizer.zero_grad()
        print(spent, file=answers, flush=True)


def measure_calls(folder):
    from probe_agent.pytorch import PrecisionDebugger

    debugger, x = PrecisionDebugger(dump_path=folder), torch.ones(8)
    for calls in (1_000, 10_000, 100_000):
        began = time.process_time()
        debugger.start()
        for _ in range(calls):
            x.sin()
        debugger.stop()
        debugger.step()
        each = (time.process_time() - began) / calls
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{calls:>7} calls: {each * 1e6:.0f} us each, peak memory {peak:.0f} MiB")


def take_turns(packages, *job):
    """Return each package's times. `packages` has what each adds to PYTHONPATH."""
    with ExitStack() as stack:
        log, workers = stack.enter_context(tempfile.TemporaryFile("w+")), {}
        for package, path in packages.items():
            paths = os.pathsep.join(filter(None, [path, os.environ.get("PYTHONPATH")]))
            worker = subprocess.Popen(
                [sys.executable, __file__, "--worker", package, *job],
                env={**os.environ, "PYTHONPATH": paths},
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, bufsize=0,
            )  # fmt: skip
            workers[package] = stack.enter_context(worker)
        times = {package: [] for package in packages}
        for _ in range(WARM_UP + ROUNDS):
            for package, worker in workers.items():
                worker.stdin.write(b"\n")
                if not (answer := worker.stdout.readline()):
                    log.seek(0)
                    sys.exit(log.read())
                times[package].append(float(answer))
    return {package: spent[WARM_UP:] for package, spent in times.items()}


def ratio(times, others):
    return statistics.median(a / b for a, b in zip(times, others, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--msprobe", metavar="DIR", help="where msprobe is installed")
    parser.add_argument("--model", choices=MODELS, default="blocks")
    parser.add_argument("--task", choices=TASKS, help="default: both")
    parser.add_argument("--level", default="L1", choices=("L0", "L1", "mix"))
    parser.add_argument("--calls", action="store_true", help="dump up to 100,000 small calls")
    parser.add_argument("--worker", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.worker or options.calls:
        with tempfile.TemporaryDirectory() as folder:
            if options.calls:
                measure_calls(folder)
            else:
                serve_steps(*options.worker, folder)
        return
    for task in [options.task] if options.task else TASKS:
        packages = {PLAIN: "", "probe_agent": ""}
        if options.msprobe:
            packages["msprobe"] = options.msprobe
        plain, ours, *others = take_turns(packages, options.model, task, options.level).values()
        usual = statistics.median(plain) * 1000
        line = f"{task}: {ratio(ours, plain):.1f}x a plain step of {usual:.0f} ms"
        for theirs in others:
            line += f"; msprobe {ratio(theirs, plain):.1f}x"
            line += f", of which that is {ratio(ours, theirs):.2f}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
