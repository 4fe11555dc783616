"""What the online check costs a job, as ratios within one run: python benchmarks/online.py

It trains a two-layer Llama (width 256, batch 2 x 128, AdamW, float32) in this process, against a
real server on loopback. Plain and checked steps alternate.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from probe_agent import Agent
from probe_server.commands import certs

ROUNDS = 5


def make_step():
    config = transformers.LlamaConfig(
        vocab_size=2048, hidden_size=256, intermediate_size=688, num_hidden_layers=2,
        num_attention_heads=4, use_cache=False,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        """Return the CPU seconds that this process spent."""
        start = time.process_time()
        ids = torch.randint(2048, (2, 128))
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.process_time() - start

    return step


def measure(step, address, folder, number):
    def agent(name, **options):
        return Agent(address, folder, job_id=f"{name}{number}", **options)

    plain, figures = step(), {}
    with agent("idle", steps=[9]):
        step()  # The first starts the sidecar.
        figures["a step that is not chosen"] = step() / plain
    with agent("sample"):
        step()
        figures["sample, once every signature is known"] = step() / plain
    start = time.perf_counter()
    with agent("all", coverage="all"):
        figures["all"] = step() / plain
    figures["all, until the last verdict (wall time)"] = (time.perf_counter() - start) / plain
    return plain, figures


def main():
    torch.set_num_threads(1)
    step = make_step()
    for _ in range(3):
        step()
    with tempfile.TemporaryDirectory() as folder:
        certs.write(Path(folder))
        command = [Path(sys.executable).with_name("probe-server"), "--tls-path", folder]
        command += ["--host", "127.0.0.1", "--port", "0", "-o", folder]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                address = server.stdout.readline().split()[-1]
                rounds = [measure(step, address, folder, number) for number in range(ROUNDS)]
            finally:
                server.terminate()
                server.communicate()
        summary = json.loads(Path(folder, "all0", "summary.json").read_text())
    print(f"plain step: {statistics.median(plain for plain, _ in rounds):.3f} s")
    for name in rounds[0][1]:
        ratios = [figures[name] for _, figures in rounds]
        print(f"{name}: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")
    print(f"all: {summary['bytes_received'] / 1e6:.0f} MB sent, {summary['counts']}")


if __name__ == "__main__":
    main()
