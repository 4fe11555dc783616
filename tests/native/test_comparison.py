import math
import platform
import shutil
import struct
import subprocess
from itertools import product
from pathlib import Path

import pytest
import torch

from native import build
from probe_server.replay import formats
from probe_server.verdict import error_scan
from probe_server.verdict.metrics import ErrorTotals
from probe_server.verdict.output_pair import OutputPair

HOST = [Path(__file__).with_name("comparison_host.cpp"), build.SOURCES / "comparison.cpp"]
SIZES = (1, 511, 512, 1031, 2048)  # Around the tile's 512.
SCALES = (1.0, 1e-4, 1e-7, 3e4, 1e-25, 1e-38, 1e25, 1e38, 1e200)
FLAWS = ("none", "rounding", "gross", "one", "stale", "special", "mask", "hidden")
SUMS = {"products", "actual_squares", "expected_squares", "squared_errors", "relative", "ulps"}


def hide(expected, number, generator):
    """Scatter values that round to no finite number, at a rate that changes from tile to tile."""
    fills = [math.nan, -math.nan, math.inf, -math.inf, -2 * number.largest]
    chosen = torch.randint(len(fills), expected.shape, generator=generator)
    rates = torch.rand(4, generator=generator).mul(1.4).sub(0.2).repeat_interleave(512)
    hidden = torch.rand(len(expected), generator=generator) < rates[: len(expected)]
    expected[hidden] = torch.tensor(fills, dtype=torch.float64)[chosen][hidden]


def make(dtype, scale, flaw, seed):
    generator = torch.Generator().manual_seed(seed)
    size, number = SIZES[seed % len(SIZES)], formats.number_format(dtype)
    expected, noise, spread = torch.randn(3, size, generator=generator, dtype=torch.float64)
    expected, places = expected * scale, torch.randint(size, (12,), generator=generator)
    expected[places[:2]] = 0
    if flaw == "mask":
        expected[size // 3 :] = -math.inf if seed % 2 else -number.largest
    if flaw == "hidden":
        hide(expected, number, generator)
        flaw = ("none", "rounding", "gross", "stale", "special")[seed // len(FLAWS) % 5]
    errors = {"rounding": noise * 6 * number.unit, "gross": noise * 10 ** (2 * spread - 3)}
    actual, before = (expected * (1 + errors.get(flaw, 0))).to(dtype), (expected * 1.5).to(dtype)
    if flaw in ("one", "stale"):
        actual[places[-1]] = before[places[-1]] * (1 if flaw == "stale" else -1)
    if flaw == "special":
        edges = [math.nan, math.inf, -math.inf, number.largest, number.largest * 1.01, number.floor]
        for side in actual, expected:
            chosen = torch.randint(len(edges), (12,), generator=generator)
            side[places.sort().values] = torch.tensor(edges, dtype=torch.float64)[chosen].to(side)
    if seed % 4 == 3:  # As an operator's invariant hands them over.
        actual, before = actual.double() * (1 + 1e-12 * (seed % 8 == 3)), before.double()
    return OutputPair(actual, expected, dtype, before)


@pytest.fixture(scope="module")
def cases():
    kinds = list(product(error_scan.KINDS, SCALES, FLAWS)) * 3
    made = [(kind, make(*kind, seed)) for seed, kind in enumerate(kinds)]
    return [(kind, comparison, error_scan.plain_scan(comparison)) for kind, comparison in made]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return error_scan.ComparisonLibrary(
        build.build(build.COMPARISON, tmp_path_factory.mktemp("native"))
    )


def assert_agrees(found, kind, plain):
    for name, ours, theirs in zip(ErrorTotals._fields, found.totals, plain.totals, strict=True):
        if name == "products" and not math.isfinite(theirs):
            continue  # The cosine then comes from the squares.
        if name in SUMS or name.startswith("max_"):
            assert ours == pytest.approx(theirs, rel=1e-5, abs=1e-40), (name, kind)
        else:
            assert ours == theirs, (name, kind)
    assert (found.stale, bytes(found.marks)) == (plain.stale, bytes(plain.marks)), kind
    assert found.ratio == pytest.approx(plain.ratio, rel=1e-5), kind


def test_the_cases_reach_every_figure(cases):
    assert all(
        any(plain.totals[at] for *_, plain in cases) for at in range(len(ErrorTotals._fields))
    )
    assert {(plain.stale, plain.ratio > 1) for *_, plain in cases} >= {(1, 1), (0, 1), (0, 0)}


def test_each_variant_of_this_cpu_agrees_with_the_plain_pass(library, cases):
    for variant in reversed(library.variants):
        library.variant = variant
        for kind, comparison, plain in cases:
            assert_agrees(error_scan.native_scan(comparison, library), kind, plain)


def test_an_element_just_beyond_the_allowance_is_a_suspect(library):
    actual = torch.ones(1024)
    expected = torch.ones(1024, dtype=torch.float64)
    expected[700] = 1 / (1 + 2.0**-21 * (1 + 1e-8))
    found = error_scan.native_scan(OutputPair(actual, expected, torch.float32), library)
    assert found.ratio > 1 and found.suspects(1024).nonzero().tolist() == [[700]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_one_wrong_element_among_right_nans_and_infinities_is_found(library, dtype):
    largest = formats.number_format(dtype).largest
    limit = largest + 2.0 ** math.floor(math.log2(largest)) * formats.number_format(dtype).unit
    values = [math.nan, math.inf, -math.inf, 0, 1, limit, -limit, limit * (1 - 2.0**-22)]
    for variant, ours, theirs in product(
        reversed(library.variants), [*values[:5], largest], values
    ):
        library.variant = variant
        expected = torch.tensor([1, -math.inf, math.nan, 2], dtype=torch.float64).repeat(256)
        actual = expected.to(dtype)
        actual[701], expected[701] = ours, theirs
        pair = OutputPair(actual, expected, dtype)
        found = error_scan.native_scan(pair, library)
        assert_agrees(found, (variant, ours, theirs), error_scan.plain_scan(pair))


def test_strided_and_lazy_tensors_are_read_by_their_values(library, monkeypatch):
    monkeypatch.setattr(error_scan, "library", lambda: library)
    expected = torch.arange(4096, dtype=torch.float64).view(64, 64)
    for actual, right in (
        (expected.float().T, expected.T),
        (torch._neg_view(expected.float()), -expected),
        (torch.zeros(64, 64), torch._efficientzerotensor((64, 64), dtype=torch.float64)),
    ):
        assert not error_scan.scan(OutputPair(actual, right, torch.float32)).totals.unequal
    with pytest.raises(ValueError, match="cannot read"):
        library.compare(torch.ones(8), expected, None, ())


@pytest.fixture(scope="module")
def case_file(cases, tmp_path_factory):
    path = tmp_path_factory.mktemp("cases") / "cases"
    with path.open("wb") as file:
        for _, comparison, _ in cases:
            head = comparison.shape.numel(), error_scan.KINDS[comparison.given[0].dtype]
            file.write(struct.pack("=2q11d", *head, *error_scan.native_limits(comparison)))
            for side in (*comparison.given, comparison.expected):
                file.write(side.view(torch.uint8).numpy().tobytes())
    return path


def assert_host_agrees(output, cases):
    """Return the variants that it ran."""
    lines = [line.split() for line in output.splitlines()]
    variants = {line[0] for line in lines}
    for variant in variants:
        own = [line[1:] for line in lines if line[0] == variant]
        for (*figures, marks), (kind, _, plain) in zip(own, cases, strict=True):
            *totals, ratio, stale = map(float, figures)
            found = error_scan.ErrorScan(ErrorTotals(*totals), ratio, stale, bytes.fromhex(marks))
            assert_agrees(found, kind, plain)
    return variants


def test_under_sanitizers(sanitized, library, cases, case_file):
    output = sanitized("address,undefined", HOST, case_file)
    assert assert_host_agrees(output, cases) == set(library.variants)


def test_neon_under_an_emulator(cases, case_file, tmp_path):
    tools = [shutil.which(name) for name in ("aarch64-linux-gnu-g++", "qemu-aarch64")]
    if platform.machine() == "aarch64" or not all(tools):
        pytest.skip("it needs Debian's g++-aarch64-linux-gnu and qemu-user, on x86-64")
    host = build.compile_to(tmp_path / "host", [*map(str, HOST), "-static"], tools[:1])
    output = subprocess.check_output([tools[1], host, case_file], text=True, timeout=300)
    assert assert_host_agrees(output, cases) == {"neon", "scalar"}
