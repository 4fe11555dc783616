"""Checks dumps with `probe run-ut`, and prints each one's counts and CPU time.

python -m benchmarks.run_ut [--msprobe FOLDER] [--first N] DUMP...

With `--msprobe`, the release that is installed in FOLDER checks each dump too, and then its
`api_precision_compare` is given our details file as both of its inputs.
"""

import argparse
import csv
import json
import os
import resource
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from probe_server.dumps.dump import read_dump


def timed(*command, **variables):
    """Return the CPU seconds of a Python module and its children."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    environment = {**os.environ, **variables}
    process = subprocess.run(
        [sys.executable, "-m", *map(str, command)], env=environment, capture_output=True
    )
    if b"Traceback" in process.stderr:
        sys.stderr.buffer.write(process.stderr[-2000:])
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def verdicts(folder, pattern):
    with next(folder.glob(pattern)).open(encoding="utf-8-sig", newline="") as file:
        return dict(Counter(word for row in list(csv.reader(file))[1:] for word in row[1:3]))


def race(release, dump, ours, folder):
    def msprobe(*arguments):
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), release]))
        return timed("benchmarks.run_ut.with_msprobe", *arguments, "-o", folder, PYTHONPATH=path)

    is_new = any(Path(release).glob("msprobe/pytorch/*/acc_check"))
    start = [] if is_new else ["-f", "pytorch"]
    details = next(ours.glob("accuracy_checking_details_*"))
    msprobe(*start, "api_precision_compare", "-npu", details, "-gpu", details)
    print(
        "  api_precision_compare:", verdicts(folder, "api_precision_compare_result_*"), flush=True
    )
    seconds = msprobe(*start, "acc_check" if is_new else "run_ut", "-api_info", dump)
    print(f"  msprobe: {seconds:.1f} s,", verdicts(folder, "accuracy_checking_result_*"))
    return seconds


def first_apis(dump, count, folder):
    """Return a copy of a statistics dump with its first APIs, and their backward entries."""
    content = json.loads(dump.read_text())
    calls = {name: name.rpartition(".")[0] for name in content["data"]}
    kept = set(list(dict.fromkeys(calls.values()))[:count])
    content["data"] = {name: e for name, e in content["data"].items() if calls[name] in kept}
    (copy := folder / dump.name).write_text(json.dumps(content))
    copy.chmod(0o640)
    return copy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--msprobe", metavar="FOLDER")
    parser.add_argument("--first", type=int, metavar="N", help="only the first N APIs")
    parser.add_argument("dumps", nargs="+", type=Path)
    flags = parser.parse_args()
    for given in flags.dumps:
        dump = read_dump(given).path
        with tempfile.TemporaryDirectory() as scratch:
            ours = Path(scratch, "ours")
            if flags.first:
                dump = first_apis(dump, flags.first, Path(scratch))
            seconds = timed("probe_server.commands.probe", "run-ut", "-api_info", dump, "-o", ours)
            summary = json.loads((ours / "summary.json").read_text())
            counts = {key: count for key, count in summary["counts"].items() if count}
            recorded = summary["offline"]["recorded"]
            print(f"{given}: {seconds:.1f} s, {counts}, {recorded} as recorded", flush=True)
            for finding in summary["findings"]:
                print("  {status} x{count}: {api}: {message}".format(**finding), flush=True)
            for reason, count in summary["reasons"]["skip"].items():
                print(f"  SKIP x{count}: {reason}", flush=True)
            if flags.msprobe:
                ratio = race(flags.msprobe, dump, ours, Path(scratch)) / seconds
                print(f"  {ratio:.1f} times ours")


if __name__ == "__main__":
    main()
