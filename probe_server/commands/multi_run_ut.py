"""`probe multi-run-ut`: `run-ut` with msprobe's default of eight processes."""

import argparse

from probe_server.commands import run_ut

NAMES = ("multi-run-ut", "multi_run_ut", "multi_acc_check")
SUMMARY = "run-ut in several processes"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    run_ut.add_arguments(parser, splits=8)


def run(flags: argparse.Namespace) -> int:
    return run_ut.run(flags)
