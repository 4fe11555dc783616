"""Prints the scorecard: python -m benchmarks.scorecard {clean,faults,opinfo} [options]"""

import argparse
import multiprocessing
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor

from benchmarks.scorecard import models, opinfo, tasks

_ALARMS = ["true error", "error", "warning", "SKIP"]


def _each(function, items, jobs):
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), tasks.prepare) as pool:
        yield from zip(items, pool.map(function, items), strict=True)


def _table(header, groups, columns):
    print(
        f"| {header} | all | "
        + " | ".join(columns)
        + " |\n|---"
        + "|--:" * (len(columns) + 1)
        + "|"
    )
    for name, counts in {**groups, "**total**": sum(groups.values(), Counter())}.items():
        print(
            f"| {name} | {counts.total():,} | "
            + " | ".join(f"{counts[c]:,}" for c in columns)
            + " |"
        )


def _list_alarms(rows):
    examples = defaultdict(list)
    for operator, status, text in rows:
        if status != "pass":
            examples[status, operator].append(text)
    for (status, operator), texts in sorted(examples.items()):
        print(f"{status} {operator} x{len(texts)}: {texts[0]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["clean", "faults", "opinfo"])
    parser.add_argument(
        "--models", nargs="+", default=["report"], help="calibration, report, names"
    )
    parser.add_argument("--precisions", nargs="+", default=models.PRECISIONS)
    parser.add_argument("--device", choices=tasks.DEVICES, default="cpu")
    parser.add_argument("--samples", type=int, default=6, help="for each OpInfo entry and dtype")
    parser.add_argument("--dtypes", nargs="+", default=opinfo.DTYPES, help="for OpInfo")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of OpInfo entries' names")
    parser.add_argument("--jobs", type=int, default=2)
    flags = parser.parse_args()
    sets = {"calibration": models.CALIBRATION, "report": models.REPORT}
    names = [name for word in flags.models for name in sets.get(word, [word])]
    workloads = [(name, precision) for name in names for precision in flags.precisions]
    groups, rows = defaultdict(Counter), []

    if flags.part == "clean":
        for task, found in _each(tasks.clean, [(*w, flags.device) for w in workloads], flags.jobs):
            groups[task[0]].update(status for _, status, _ in found)
            rows += found
        _table("Model", groups, _ALARMS)
    elif flags.part == "faults":
        for _, found in _each(tasks.faulty, workloads, flags.jobs):
            for kind, status, operator, where in found:
                groups[kind][status] += 1
                rows.append(
                    (f"{kind} in {operator}", "pass" if status == "error" else "missed", where)
                )
        _table("Fault", groups, ["error", "warning", "pass", "SKIP"])
    else:
        entries = enumerate(opinfo.entries())
        chosen = [
            (i, flags.samples, flags.dtypes, flags.device)
            for i, e in entries
            if any(p in e.full_name for p in flags.only)
        ]
        rows = [row for _, found in _each(tasks.opinfo_entry, chosen, flags.jobs) for row in found]
        _table("OpInfo", {"outputs": Counter(row[1] for row in rows)}, _ALARMS)
        judged = {operator for operator, status, _ in rows if status != "SKIP"}
        print(f"{len(judged)} of {len({row[0] for row in rows})} operators judged")
    _list_alarms(rows)


if __name__ == "__main__":
    main()
