"""Compare two runs' dumps, and list the calls at which a difference begins.

python examples/compare_runs.py npu_dump/step0 gpu_dump/step0 results
"""

import sys

import pandas

from probe_server.compare import compare  # was: from msprobe.pytorch import compare


def main(npu_path: str, bench_path: str, output_path: str) -> int:
    found = compare({"npu_path": npu_path, "bench_path": bench_path}, output_path, stack_mode=True)
    for table in found.tables:
        rows = pandas.read_csv(table.path, usecols=["NPU Name", "Result", "Err_message"])
        errors = rows[rows["Result"] == "error"]
        if not errors.empty:
            print(errors.head(20).to_string(index=False))
    return found.exit_status


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    sys.exit(main(*sys.argv[1:]))
