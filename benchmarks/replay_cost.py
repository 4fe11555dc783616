"""What a worker spends on every call of one step: python -m benchmarks.replay_cost

It records the step of `benchmarks.online` once. It then decodes, replays and judges the calls on
one thread, with no transport, alternating with plain steps. It does the same for a tiny Llama's
decoding, whose calls cost little but the fixed part.
"""

import gc
import statistics
import time
import warnings
from collections import Counter

import torch
import transformers

from benchmarks.online import make_step
from probe_proto import codec, host
from probe_server.verdict import error_scan, outcome
from probe_server.verdict.judge import judge
from probe_server.workers.protocol import to_json
from tests.support.recorder import record

ROUNDS = 5


def judged(records):
    """Return the CPU seconds by operator, and the count of each verdict."""
    seconds, verdicts = Counter(), Counter()
    for header, payload in records:
        start = time.process_time()
        call = codec.decode(header, payload)
        to_json(rows := judge(call, outcome.Method()))
        seconds[call.operator] += time.process_time() - start
        verdicts.update(row.status.value for row in rows)
    return seconds, verdicts


def make_decoding():
    config = transformers.LlamaConfig(
        vocab_size=1000, hidden_size=64, intermediate_size=172, num_hidden_layers=2,
        num_attention_heads=4,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config)

    def decode():
        """Return the CPU seconds that four tokens took."""
        start = time.process_time()
        model.generate(torch.randint(1000, (1, 8)), min_new_tokens=4, max_new_tokens=4)
        return time.process_time() - start

    return decode


def measure(step):
    for _ in range(3):
        step()
    records = [(header, b"".join(buffers)) for header, buffers in map(codec.encode, record(step))]
    _, verdicts = judged(records)  # The first round imports what the trials need.
    gc.freeze()
    rounds = [(step(), judged(records)[0]) for _ in range(ROUNDS)]
    totals = sorted(seconds.total() for _, seconds in rounds)
    steps = statistics.median(seconds.total() / plain for plain, seconds in rounds)
    print(
        f"{len(records)} calls, {dict(verdicts)}, "
        f"{getattr(error_scan.library(), 'variant', 'plain')}"
    )
    print(f"{statistics.median(totals):.2f} CPU-s ({totals[0]:.2f} to {totals[-1]:.2f})")
    print(f"{steps:.1f} plain steps")
    for operator, seconds in rounds[-1][1].most_common(6):
        print(f"{seconds:6.2f} s {operator}")


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    host.reuse_freed_memory(8 << 30)
    for name, make in ("Training", make_step), ("Decoding", make_decoding):
        print(f"{name}:")
        measure(make())


if __name__ == "__main__":
    main()
