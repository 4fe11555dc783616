"""What checking every call costs, and what not checking costs: python -m benchmarks.online

It trains a two-layer Llama (width 256, batch 2 x 128, AdamW, float32) in this process, against a
warm server with two workers. Plain and checked steps alternate. For a job's first checked step,
fresh processes with and without the agent alternate. `first` or `warm` runs only that part.
"""

import compileall
import contextlib
import json
import statistics
import subprocess
import sys
import time

import torch
import transformers

import probe_agent
import probe_proto
from benchmarks.measuring import interval, mean_interval, serving, spread

ROUNDS = 7
IDLE_ROUNDS = 8
FRESH_ROUNDS = 5
LATER_STEP = 3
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
        with probe_agent.Agent(server.address, server.tls, steps=[10**6]):
            step()
            time.sleep(SIDECAR_START_SECONDS)
            inside = [step() for _ in range(8)][2:]
        time.sleep(SIDECAR_START_SECONDS)  # For the server's report.
        after = [step() for _ in range(5)][2:]
        ratios += [a / b for a, b in zip(inside, before + after, strict=True)]
    print(f"Outside the chosen steps, CPU time: {interval(ratios)}")


def every_call(step, server, name, chosen):
    """Return a plain step's CPU time, the last chosen one's, its wait, and the job's summary."""
    with probe_agent.Agent(server.address, server.tls, job_id=name, coverage="all", steps=chosen):
        for number in range(chosen[-1] + 1):
            if number == 1:
                time.sleep(SIDECAR_START_SECONDS)
            if number < chosen[0]:
                plain = step()
            else:
                began, checked = time.perf_counter(), step()
    return plain, checked, time.perf_counter() - began, server.job(name).summary


def fresh_job(address="", tls="", chosen=LATER_STEP):
    """Print each step's CPU time. That of step 0 includes the agent's start."""
    step, chosen = make_step(), int(chosen)
    began, seconds = time.process_time(), []
    agent = address and probe_agent.Agent(address, tls, coverage="all", steps=[chosen])
    with agent or contextlib.nullcontext():
        for _ in range(chosen + 1):
            step()
            seconds.append(time.process_time() - began)
            began = time.process_time()
    print(json.dumps(seconds))


def first_checked_step(server):
    def run(*arguments):
        command = [sys.executable, "-m", "benchmarks.online", "job", *map(str, arguments)]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    for package in probe_agent, probe_proto:  # As an install does.
        compileall.compile_dir(package.__path__[0], quiet=2)
    ratios = {0: [], LATER_STEP: []}
    for _ in range(FRESH_ROUNDS):
        first = run(server.address, server.tls, 0)
        plain, later = run(), run(server.address, server.tls, LATER_STEP)
        for number, checked in (0, first), (LATER_STEP, later):
            ratios[number].append(checked[number] / plain[number])
            print(
                f"Step {number}: {checked[number]:.3f} s, plain {plain[number]:.3f} s", flush=True
            )
    print("A job's first checked step, beside the same step of a fresh process without the agent:")
    print(f"  step 0, with the agent's start: {mean_interval(ratios[0], digits=2)}")
    print(f"  step {LATER_STEP}: {mean_interval(ratios[LATER_STEP], digits=2)}")


def warm_steps(server):
    step = make_step()
    runs = [every_call(step, server, f"one{n}", range(3, 4)) for n in range(ROUNDS + 1)][1:]
    plain, checked, waits, summaries = zip(*runs, strict=True)
    print(f"A plain step: {statistics.median(plain):.3f} s")
    print("Every call of one step:")
    print(f"  the job's CPU time: {spread([b / a for a, b, *_ in runs])}")
    own = [summary["coverage"]["agent_seconds"] for summary in summaries]
    print(f"  the agent's own account: {spread(own, ' s')}, of {spread(checked, ' s')}")
    print(f"  until the last verdict: {spread(waits, ' s')}")
    print(f"  sent: {spread([summary['bytes_received'] / 1e6 for summary in summaries], ' MB')}")
    print(f"  {summaries[-1]['counts']}")
    runs = [every_call(step, server, f"two{n}", range(3, 5)) for n in range(3)]
    print(f"The second of two such steps: {spread([b / a for a, b, *_ in runs])}")
    outside_the_chosen_steps(step, server)


def main(part="", *arguments):
    torch.set_num_threads(1)
    if part == "job":
        fresh_job(*arguments)
        return
    with serving("--workers", 2) as server:
        if part != "first":
            warm_steps(server)
        if part != "warm":
            first_checked_step(server)


if __name__ == "__main__":
    main(*sys.argv[1:])
