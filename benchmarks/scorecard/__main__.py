"""Prints the scorecard: python -m benchmarks.scorecard PART [options]

clean   the alarms in a training step of each model
sizes   how many faults are found, by their size and dtype
faults  how many are found of each kind, at one size that is well beyond rounding
opinfo  the alarms in PyTorch's OpInfo samples
"""

import argparse
import multiprocessing
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor

from benchmarks.scorecard import opinfo, tasks
from tests.support import models, planted_faults

_ALARMS = ["true error", "error", "warning", "SKIP"]
_VERDICTS = ["error", "warning", "pass", "SKIP"]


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


def _print_signatures(reasons):
    used = reasons.pop("", 0)
    print(f"Planted in the first call of {used:,} signatures. Left out: {dict(reasons)}")


def _faults(workloads, jobs):
    """Print the tables, and return a row for each fault that was planted."""
    groups, rows, signatures = defaultdict(Counter), [], Counter()
    for _, (found, reasons) in _each(tasks.faulty, workloads, jobs):
        signatures += reasons
        for kind, status, operator, where in found:
            groups[kind][status] += 1
            missed = status not in ("error", "dropped")
            rows.append((f"{kind} in {operator}", "missed" if missed else "pass", where))
    _print_signatures(signatures)
    print("A dropped fault changed the values too little to count, and was not judged.")
    for header, structural in ("Numerical fault", False), ("Structural fault", True):
        kinds = [
            kind
            for kind in planted_faults.FAULTS
            if (kind in planted_faults.STRUCTURAL) == structural
        ]
        _table(header, {kind: groups[kind] for kind in kinds}, [*_VERDICTS, "dropped"])
        print()
    total = sum(groups.values(), Counter())
    judged = ", ".join(f"{total[verdict]:,} {verdict}" for verdict in _VERDICTS)
    print(f"Both kinds, less the dropped: {total.total() - total['dropped']:,} planted; {judged}")
    return rows


def _sizes(workloads, stride, jobs):
    outcomes, signatures = Counter(), Counter()
    for _, (found, reasons) in _each(tasks.by_size, [(*w, stride) for w in workloads], jobs):
        outcomes += found
        signatures += reasons
    _print_signatures(signatures)
    print(
        f"One signature in {stride} was taken. Each cell is the share of the faults that got an "
        "`error`.\nThose that rounded away and changed nothing were dropped, and are counted apart."
    )

    def cell(*key):
        judged = sum(outcomes[(*key, verdict)] for verdict in _VERDICTS)
        share = f"{outcomes[(*key, 'error')] / judged:.1%} of {judged:,}" if judged else "none"
        dropped = outcomes[(*key, "dropped")]
        return f"{share} ({dropped:,} dropped)" if dropped else share

    for dtype, sizes in tasks.SIZES.items():
        if any(key[0] == dtype for key in outcomes):
            print(f"\n| {dtype}, too large by this fraction | {' | '.join(planted_faults.SIZED)} |")
            print("|--:" * (len(planted_faults.SIZED) + 1) + "|")
            for size in sizes:
                cells = " | ".join(cell(dtype, kind, size) for kind in planted_faults.SIZED)
                print(f"| {size:g} | {cells} |")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=["clean", "sizes", "faults", "opinfo"])
    parser.add_argument(
        "--models", nargs="+", default=["report"], help="calibration, report, names"
    )
    parser.add_argument("--precisions", nargs="+", default=models.PRECISIONS)
    parser.add_argument("--device", choices=tasks.DEVICES, default="cpu")
    parser.add_argument("--samples", type=int, default=6, help="for each OpInfo entry and dtype")
    parser.add_argument("--dtypes", nargs="+", default=opinfo.DTYPES, help="for OpInfo")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of OpInfo entries' names")
    parser.add_argument("--stride", type=int, default=1, help="for sizes: every Nth signature")
    parser.add_argument("--jobs", type=int, default=2)
    flags = parser.parse_args()
    sets = {"calibration": models.CALIBRATION, "report": models.REPORT}
    names = [name for word in flags.models for name in sets.get(word, [word])]
    workloads = [(name, precision) for name in names for precision in flags.precisions]
    groups, rows = defaultdict(Counter), []
    if flags.part == "opinfo":
        print(f"Up to {flags.samples} samples an entry, in {', '.join(flags.dtypes)}")
    else:
        print(f"The third step of {', '.join(names)}, in {', '.join(flags.precisions)}")
    if flags.part in ("clean", "opinfo"):
        print(f"Device: {flags.device}")

    if flags.part == "clean":
        for task, found in _each(tasks.clean, [(*w, flags.device) for w in workloads], flags.jobs):
            groups[task[0]].update(status for _, status, _ in found)
            rows += found
        _table("Model", groups, _ALARMS)
    elif flags.part == "sizes":
        _sizes(workloads, flags.stride, flags.jobs)
    elif flags.part == "faults":
        rows = _faults(workloads, flags.jobs)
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
