"""`probe compare`: find the first call at which two runs' dumps part."""

import argparse
from typing import Any

from probe_proto.errors import UsageError
from probe_server.commands.preflight import COMPARISON, require, writable_folder

NAMES = ("compare",)
SUMMARY = "compare two runs' dumps, and name the first call where they part"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(short: str, name: str, meaning: str, metavar: str = "", **options: Any) -> None:
        spellings = dict.fromkeys([*short.split(), f"--{name}", f"--{name.replace('-', '_')}"])
        if metavar:
            parser.add_argument(*spellings, metavar=metavar, help=meaning, **options)
        else:
            parser.add_argument(*spellings, action="store_true", help=meaning)

    add("-tp", "target-path", "the run under test: a dump.json, a step folder or a dump", "PATH")
    add("-gp", "golden-path", "the run that is trusted, likewise", "PATH")
    add("-i", "input-path", "a JSON file with npu_path and bench_path, in place of those", "FILE")
    add("-o", "output-path", "default: the working folder", "DIR")
    add("-s", "stack-mode", "add each call's stack; with -tp, they are added if there are any")
    add("-f -fm", "fuzzy-match", "pair calls by their order and shapes, not by their counters")
    add("-dm", "data-mapping", "a YAML file that pairs rows or entries of different names", "FILE")
    for short, name, meaning in (
        ("-lm", "layer-mapping", "for each class, what the other model calls its children"),
        ("-cm", "cell-mapping", "what the other model calls a layer, by its whole path"),
        ("-am", "api-mapping", "which of PyTorch's APIs one of MindSpore's stands for"),
    ):
        add(short, name, f"a YAML file that says {meaning}", "FILE", nargs="?", const=True)
    add("", "xlsx", "write a coloured workbook in place of a CSV")
    add("", "rank", "the ranks of two folders to compare, like 0,2-3", "LIST")
    add("", "step", "the steps of two folders to compare", "LIST")
    # msprobe's switches for its advice file and its search for the first difference.
    add("-c", "compare-only", argparse.SUPPRESS)
    add("-da", "diff-analyze", argparse.SUPPRESS)


def run(flags: argparse.Namespace) -> int:
    paths = {"npu_path": flags.target_path, "bench_path": flags.golden_path}
    if not (all(paths.values()) if flags.input_path is None else not any(paths.values())):
        raise UsageError("give either -i, or both -tp and -gp")
    require(*COMPARISON)
    folder = writable_folder("." if flags.output_path is None else flags.output_path, "-o")
    from probe_server.compare import compare

    return compare(
        paths if flags.input_path is None else flags.input_path,
        folder,
        stack_mode=flags.stack_mode or (None if flags.input_path is None else False),
        fuzzy_match=flags.fuzzy_match,
        data_mapping=flags.data_mapping,
        layer_mapping=flags.layer_mapping,
        cell_mapping=flags.cell_mapping,
        api_mapping=flags.api_mapping,
        xlsx=flags.xlsx,
        ranks=flags.rank,
        steps=flags.step,
    ).exit_status
