"""torchao's recipes on a pretrained model: false errors, skipped calls, and a 2% fault in scale.

python -m benchmarks.quantised [--layers 30] [--tokens 64]

PROBE_TEST_STACKS names the folder that has torchao. The model comes from Hugging Face.
"""

import argparse

from benchmarks.measuring import serving
from tests.support.torchao_job import measure


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--tokens", type=int, default=64)
    options = parser.parse_args()
    with serving() as server:
        outcomes, findings = measure(server, options.layers, options.tokens)
    print("| Recipe | Outputs | Errors | Warnings | Skipped | Products passed | 2% faults found |")
    print("|---|---|---|---|---|---|---|")
    for recipe, (healthy, products, faulty, _) in outcomes.items():
        cells = [healthy.total(), *(healthy[status] for status in ("error", "warning", "SKIP"))]
        cells.append(f"{products['pass']} of {products.total()}")
        cells.append(f"{faulty['error']} of {faulty.total()}")
        print(f"| {recipe} | {' | '.join(map(str, cells))} |")
    for finding in findings:
        print(f"{finding['operator']}, {finding['status']}: {finding.get('diagnosis')}")


if __name__ == "__main__":
    main()
