"""What a worker spends on every call of one step: python -m benchmarks.replay_cost

It records the step of `benchmarks.online` once. It then decodes, replays and judges the calls on
one thread, with no transport, alternating with plain steps.
"""

import gc
import statistics
import time
import warnings
from collections import Counter

import torch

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


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    host.reuse_freed_memory(8 << 30)
    step = make_step()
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


if __name__ == "__main__":
    main()
