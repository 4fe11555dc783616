"""What comparing 16M elements costs, over reading them: python -m benchmarks.comparison

Reading is the faster of torch's and NumPy's maximum over both arrays as integers. Reads and
comparisons alternate on one thread, and each figure is a median of the pairs' CPU times.
"""

import statistics
import sys
import time

import torch

from probe_server.verdict import error_scan, metrics
from probe_server.verdict.output_pair import OutputPair

SIZE = 1 << 24
PAIRS = 15
SIDE = 1 << 12


def seconds(function):
    start = time.thread_time()
    function()
    return time.thread_time() - start


def outputs(dtype):
    """Yield a correctly rounded output, a long sum's with its many suspects, and masked ones."""
    expected = torch.randn(SIZE, dtype=torch.float64)
    yield "rounded", expected.to(dtype), expected
    yield "summed", (expected + 4e-7 * torch.randn(SIZE)).to(dtype), expected
    places, chance = torch.arange(SIZE), torch.rand(SIZE)
    fills = {"-inf": -torch.inf, "inf": torch.inf, "NaN": torch.nan}
    mixed = torch.tensor([*fills.values()], dtype=torch.float64)[places % len(fills)]
    fills["the least value"] = torch.finfo(dtype).min
    for pattern, hidden, fill in (
        (f"triangles of {SIDE}", places % SIDE > places // SIDE, "-inf"),
        ("triangles of 128", places % 128 > places // 128 % 128, "-inf"),
        ("stripes of 1", places % 2 == 0, "inf"),
        ("stripes of 512", places // 512 % 2 == 0, "NaN"),
        ("at random", chance < 0.5, "-inf"),
        ("at random", chance < 0.5, "NaN or infinite"),
        ("at random", chance < 0.5, "the least value"),
    ):
        masked = torch.where(hidden, fills.get(fill, mixed), expected)
        yield f"half {fill}, {pattern}", masked.to(dtype), masked


def ratios(comparison, compare, pairs):
    words = [t.view(torch.int32) for t in (comparison.given[0], comparison.expected)]
    readers = (lambda: [t.max() for t in words], lambda: [t.numpy().max() for t in words])
    for _ in range(pairs):
        read = min(map(seconds, readers))
        yield seconds(lambda: metrics.from_totals(compare(comparison).totals)) / read, read


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if (library := error_scan.library()) is None:
        sys.exit("The library is not built: run `python native/build.py`.")
    for dtype in torch.float32, torch.bfloat16, torch.float16:
        for name, actual, expected in outputs(dtype):
            ways = [(library.variant, error_scan.scan, PAIRS)]
            ways += [("plain", error_scan.plain_scan, 1)] * (name == "rounded")
            for way, compare, pairs in ways:
                measured = ratios(OutputPair(actual, expected, dtype), compare, pairs)
                found, reads = zip(*measured, strict=True)
                print(
                    f"{dtype}, {name}, {way}: {statistics.median(found):.2f}x "
                    f"({min(found):.2f} to {max(found):.2f}) "
                    f"of {statistics.median(reads) * 1e3:.1f} ms"
                )


if __name__ == "__main__":
    main()
