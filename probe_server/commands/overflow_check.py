"""`probe overflow-check`: whose fault is each NaN and infinity of a dump?"""

import argparse
import asyncio
import sys

from probe_server.commands import dump_flags
from probe_server.commands.preflight import writable_folder

NAMES = ("overflow-check", "run_overflow_check")
SUMMARY = "tell the overflows that the mathematics demands from those that only the device has"

add_arguments = dump_flags.add_arguments


def run(flags: argparse.Namespace) -> int:
    devices, seconds, jit_compile = dump_flags.worker_options(flags)
    dump = dump_flags.dump(flags)

    # These are slow to import, and `probe --help` needs none.
    from probe_server.report.api_filter import ApiFilter
    from probe_server.report.tables import new_stamp
    from probe_server.report.terminal import Terminal
    from probe_server.run_ut import session, tasks
    from probe_server.run_ut.overflows import Overflows

    work = tasks.make_plan(dump, ApiFilter(), False, ())
    for remark in work.remarks:
        print(f"probe: {remark}", file=sys.stderr)
    folder = writable_folder("." if flags.out_path is None else flags.out_path, "-o")
    setup = tasks.Setup.of(dump, folder, new_stamp(folder), jit_compile)

    async def check() -> int:
        count = min(len(devices), len(work.tasks))
        async with session.DumpPool(setup, devices, count, seconds) as pool:
            overflows = Overflows(dump, work, setup)
            await pool.run(work, overflows.add)
        Terminal().say(overflows.summary(pool.devices))
        return overflows.answer.status

    with dump_flags.writing(folder):
        return asyncio.run(check())
