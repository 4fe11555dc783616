"""What report.html costs with a million verdicts: python -m benchmarks.report_page [--keep DIR]

The results are made up: 1,000 ranks, 5,000 steps, 120 operators and 2,400 modules, which is more
groups than the table holds. Thirty operators fail on one rank in a hundred, and the loss becomes
NaN. Times are CPU seconds.

A server makes the page from its calls, here all passing, and `probe report` from the files.
"""

import argparse
import codecs
import csv
import json
import random
import resource
import tempfile
import time
from pathlib import Path

from benchmarks import browser
from probe_proto.call import Site
from probe_server.report import tables
from probe_server.report.page import Page
from probe_server.report.page.details import rows_of_call
from probe_server.report.summary import Summary
from probe_server.verdict.outcome import Row, Status
from tests.support import stories

RANKS, STEPS, OPERATORS, MODULES, FAULTY = 1000, 5000, 120, 2400, 30
ROWS_PER_RANK = 1000
STAMP = "20260101120000"
MESSAGE = "beyond what rounding explains: {:,} of 8,192 elements are off; worst at [49, 86]"


def append(folder, rank, steps, draw):
    with (folder / f"accuracy_checking_details_{STAMP}_rank{rank}.csv").open(
        "a", encoding="utf-8", newline=""
    ) as file:
        if not file.tell():
            file.write(codecs.BOM_UTF8.decode() + ",".join(tables.DETAILS) + "\r\n")
        figures = [f"{draw.random():.12g}" for _ in range(17)]
        for step in steps:
            module, operator = draw.randrange(MODULES), draw.randrange(OPERATORS)
            wrong = operator < FAULTY and rank % 100 == 37 and step >= 100 * operator + 1000
            ratio = 10 ** (draw.uniform(1, 3) if wrong else draw.uniform(-3, -0.5))
            verdict = ("error", MESSAGE.format(draw.randrange(8192))) if wrong else ("pass", " ")
            csv.writer(file).writerow(
                (f"Functional.linear.{module}.forward.output.0", "torch.float64", "torch.bfloat16",
                 "[4, 2048]", *figures, *verdict, step, f"model.layers.{module}.mlp",
                 "modeling.py:244", f"{ratio:.12g}", f"aten.op{operator}.default")
            )  # fmt: skip


def summary(draw):
    case = {"dtypes": "bfloat16", "layout": "contiguous", "pass": 9, "fail": 1}
    findings = [
        {
            "operator": f"aten.op{n}.default",
            "status": "error",
            "count": 40,
            "ranks": list(range(37, RANKS, 100)),
            "first_step": 100 * n + 1000,
            "message": MESSAGE.format(n),
            "modules": [f"model.layers.{layer}.mlp" for layer in range(20)],
            "cases": [{**case, "shapes": f"[{size}, 2048]"} for size in range(64)],
            "map": {
                "shape": [4096, 2048],
                "cells": [[draw.random() for _ in range(32)] for _ in range(32)],
            },
        }
        for n in range(FAULTY)
    ]
    return {
        "format": 1,
        "counts": {"pass": RANKS * ROWS_PER_RANK - 40 * FAULTY, "error": 40 * FAULTY},
        "findings": findings,
        "ranks": [{"rank": rank, "steps_sampled": [[0, STEPS - 1]]} for rank in range(RANKS)],
        "events": [stories.event(step=STEPS - 500, trail=stories.trail(layers=500))],
        "watch": stories.watch(RANKS, range(0, STEPS, STEPS // 16), STEPS - 500, loss="nan"),
    }


def seconds(action):
    start = time.process_time()
    action()
    return round(time.process_time() - start, 2)


def in_browser(path):
    """Return the CPU seconds of the page's main thread, to load and then to search."""
    with browser.chromium() as chromium:
        tab = chromium.new_page()
        session = tab.context.new_cdp_session(tab)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})

        def spent():
            tab.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
            metrics = session.send("Performance.getMetrics")["metrics"]
            return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

        tab.goto(path.resolve().as_uri())
        loaded = spent()
        tab.fill("#search", "op7 layers.1")
        return {"browser_load_s": round(loaded, 2), "search_s": round(spent() - loaded, 2)}


def add_calls(page, summary, count):
    """Give the page its rows as a server does, and write it."""
    row = Row(Status.PASS, device_dtype="torch.bfloat16", shape="[4, 2048]", error_to_allowed=0.1)
    for number in range(count):
        module, operator = number % MODULES, f"aten.op{number // 7 % OPERATORS}.default"
        site = Site(number // RANKS * 5, module=f"model.layers.{module}.mlp")
        rows = {f"Functional.linear.{module}.forward.output.0": row}
        page.add(rows_of_call(number % RANKS, operator, site, rows))
    page.refresh(summary)


def measure(folder):
    draw = random.Random(0)
    for rank in range(RANKS):
        append(folder, rank, range(0, STEPS, STEPS // ROWS_PER_RANK), draw)
    (folder / "summary.json").write_text(json.dumps(summary(draw)))
    known, page = Summary.load(folder), Page(folder, STAMP)
    figures = {
        "csv_mb": round(sum(path.stat().st_size for path in folder.glob("*.csv")) / 1e6),
        "from_calls_s": seconds(
            lambda: add_calls(Page(folder, "new"), known, RANKS * ROWS_PER_RANK)
        ),
        "from_files_s": seconds(lambda: page.refresh(known)),
        "refresh_after_10000_rows_s": seconds(lambda: add_calls(page, known, 10_000)),
    }
    figures["page_mb"] = round(page.path.stat().st_size / 1e6, 2)
    figures["peak_memory_mb"] = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    return figures | (in_browser(page.path) if browser.find() else {"browser": browser.MISSING})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", metavar="DIR", type=Path, help="a new folder for the results")
    keep = parser.parse_args().keep
    if keep:
        keep.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(measure(keep or Path(scratch)), indent=2))


if __name__ == "__main__":
    main()
