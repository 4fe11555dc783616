"""What checking every call costs, and what not checking costs: python -m benchmarks.online

It trains a two-layer Llama (width 256, batch 2 x 128, AdamW, float32) in this process, against a
warm server with two workers. Plain and checked steps alternate.
"""

import statistics
import time

import torch
import transformers

from benchmarks.measuring import interval, serving, spread
from probe_agent import Agent

ROUNDS = 7
IDLE_ROUNDS = 8
SIDECAR_START_SECONDS = 0.7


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


def outside_the_chosen_steps(step, server):
    ratios = []
    for _ in range(IDLE_ROUNDS):
        before = [step() for _ in range(4)][1:]
        with Agent(server.address, server.tls, steps=[10**6]):
            step()
            time.sleep(SIDECAR_START_SECONDS)
            inside = [step() for _ in range(8)][2:]
        time.sleep(SIDECAR_START_SECONDS)  # For the server's report.
        after = [step() for _ in range(5)][2:]
        ratios += [a / b for a, b in zip(inside, before + after, strict=True)]
    print(f"Outside the chosen steps, CPU time: {interval(ratios)}")


def every_call(step, server, name, chosen):
    """Return a plain step's CPU time, the last chosen one's, its wait, and the job's summary."""
    with Agent(server.address, server.tls, job_id=name, coverage="all", steps=chosen):
        for number in range(chosen[-1] + 1):
            if number == 1:
                time.sleep(SIDECAR_START_SECONDS)
            if number < chosen[0]:
                plain = step()
            else:
                began, checked = time.perf_counter(), step()
    return plain, checked, time.perf_counter() - began, server.job(name).summary


def main():
    torch.set_num_threads(1)
    step = make_step()
    with serving("--workers", 2) as server:
        runs = [every_call(step, server, f"one{n}", range(3, 4)) for n in range(ROUNDS + 1)][1:]
        plain, checked, waits, summaries = zip(*runs, strict=True)
        print(f"A plain step: {statistics.median(plain):.3f} s")
        print("Every call of one step:")
        print(f"  the job's CPU time: {spread([b / a for a, b, *_ in runs])}")
        own = [summary["coverage"]["agent_seconds"] for summary in summaries]
        print(f"  the agent's own account: {spread(own, ' s')}, of {spread(checked, ' s')}")
        print(f"  until the last verdict: {spread(waits, ' s')}")
        print(
            f"  sent: {spread([summary['bytes_received'] / 1e6 for summary in summaries], ' MB')}"
        )
        print(f"  {summaries[-1]['counts']}")
        runs = [every_call(step, server, f"two{n}", range(3, 5)) for n in range(3)]
        print(f"The second of two such steps: {spread([b / a for a, b, *_ in runs])}")
        outside_the_chosen_steps(step, server)


if __name__ == "__main__":
    main()
