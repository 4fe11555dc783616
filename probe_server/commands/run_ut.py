"""`probe run-ut`: check every call of a dump."""

import argparse
import asyncio
import shlex
import sys
from dataclasses import replace
from pathlib import Path

from probe_proto import config
from probe_proto.errors import UsageError
from probe_server.commands import dump_flags
from probe_server.commands.preflight import writable_folder
from probe_server.dumps.dump import Dump
from probe_server.report import answer

NAMES = ("run-ut", "run_ut", "acc_check")
SUMMARY = "check the calls of a dump: as the job recorded them, and run again on this machine"


def add_arguments(parser: argparse.ArgumentParser, splits: int | None = None) -> None:
    dump_flags.add_arguments(parser, required=False)  # msprobe's online check goes without.
    parser.add_argument(
        *("-csv_path", "--result_csv_path", "--csv-path"),
        metavar="FILE",
        help="carry on with this earlier result file",
    )
    parser.add_argument(
        *("-f", "--filter_api", "--filter-api"),
        action="store_true",
        help="check only the first of calls with equal shapes, dtypes and scalars",
    )
    parser.add_argument(
        *("-save_error_data", "--save_error_data", "--save-error-data"),
        action="store_true",
        help="keep the tensors of calls that do not pass",
    )
    parser.add_argument(
        *("-config", "--config_path", "--config"),
        metavar="FILE",
        help="msprobe's config.json, for white_list, black_list and error_data_path",
    )
    parser.add_argument(
        *("-n", "--num_splits", "--workers"),
        metavar="N",
        default=splits,
        help=f"processes, which take the devices in turn; default: {splits or 'one a device'}",
    )
    answer.add_accept_flag(parser)
    parser.add_argument(
        "--standard",
        choices=("probe", "msprobe"),
        default="probe",
        help="whose thresholds decide; default: %(default)s",
    )


def run(flags: argparse.Namespace) -> int:
    devices, seconds, jit_compile = dump_flags.worker_options(flags)
    splits = len(devices) if flags.num_splits is None else flags.num_splits
    count = config.parse_count(splits, "-n", 1, 64)
    settings, known_faults = _settings(flags.config_path), answer.parse_accepted(flags.accept)
    _require_offline(flags, settings)
    dump = dump_flags.dump(flags)

    # These are slow to import, and `probe --help` needs none.
    from probe_server.report import api_filter
    from probe_server.report import folder as results_folder
    from probe_server.report.terminal import Terminal
    from probe_server.run_ut import resume, session, tasks
    from probe_server.run_ut.results import Results

    earlier = None
    if flags.result_csv_path is not None:
        earlier = resume.read(Path(flags.result_csv_path).expanduser())
        _require_same_dump(flags.result_csv_path, earlier.calls, dump)
    done = earlier.calls if earlier else set()
    work = tasks.make_plan(dump, api_filter.from_config(settings), flags.filter_api, done)
    for remark in work.remarks:
        print(f"probe: {remark}", file=sys.stderr)
    if earlier:
        folder = writable_folder(str(earlier.folder), "-csv_path")
    else:
        folder = writable_folder("." if flags.out_path is None else flags.out_path, "-o")
    error_data = ""
    if flags.save_error_data:
        name = settings.text("error_data_path", str(folder))
        error_data = str(writable_folder(name, settings.where("error_data_path")))

    async def check() -> int:
        stamp = earlier.stamp if earlier else results_folder.claim(folder)
        setup = tasks.Setup.of(dump, folder, stamp, jit_compile)
        setup = replace(setup, standard=flags.standard, error_data=error_data)
        async with session.DumpPool(setup, devices, min(count, len(work.tasks)), seconds) as pool:
            if earlier:
                earlier.rewrite()
            results = Results(dump, work, setup, bool(earlier), known_faults)
            for verdict in earlier.verdicts(setup.step) if earlier else ():
                results.count(*verdict)
            try:
                await pool.run(work, results.add)
            except BaseException:
                results.close(finished=False, devices=pool.devices)
                path = folder / f"accuracy_checking_result_{stamp}.csv"
                print(f"probe: stopped; carry on with -csv_path {path}", file=sys.stderr)
                raise
        Terminal().say(results.close(finished=True, devices=pool.devices))
        return results.ledger.answer.status

    with dump_flags.writing(folder):
        return asyncio.run(check())


def _settings(name: str | None) -> config.Section:
    if name is None:
        return config.Section(Path("-o"), "", {})
    file = config.load(Path(name).expanduser())
    keys = ("acc_check", "run_ut") if file.get("task") == "acc_check" else ("run_ut", "acc_check")
    section = file.section(next((key for key in keys if file.get(key) is not None), keys[0]))
    for remark in (*file.remarks(), *section.remarks()):
        print(f"probe: {remark}", file=sys.stderr)
    return section


def _require_offline(flags: argparse.Namespace, settings: config.Section) -> None:
    """Point an online config.json to `probe-server`, since msprobe's `run_ut` is its server too."""
    if not settings.flag("is_online"):
        if flags.api_info_file is None:
            raise UsageError("-api_info is required; give the path of a dump.json")
        return
    words = ["probe-server", "--config", flags.config_path]
    words += ["--standard", "msprobe"] if flags.standard == "msprobe" else []
    words += [word for operator in flags.accept for word in ("--accept", operator)]
    words += ["-o", flags.out_path] if flags.out_path else []
    words += ["--save-error-data"] if flags.save_error_data else []
    advice = f"{settings.where('is_online')} asks for the online check; run: {shlex.join(words)}"
    if flags.api_info_file is None:
        raise UsageError(advice)
    print(f"probe: only the dump is checked here. {advice}", file=sys.stderr)


def _require_same_dump(name: str, calls: set[str], dump: Dump) -> None:
    for call in sorted(calls):
        if not any(f"{call}{end}" in dump.data for end in (".forward", ".backward", "")):
            raise UsageError(
                f"-csv_path: {name} has {call}, which is not in {dump.path}; give the dump that "
                "it was made from"
            )
