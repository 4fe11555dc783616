"""python -m fuzz record|spool|connection [libFuzzer's options, such as -runs=1000000]

It needs `pip install atheris`. An input that crashes, takes over 5 s or needs over 512 MB ends the
run, and is saved in the working folder.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import atheris


def main():
    if sys.argv[1:2] not in (["record"], ["spool"], ["connection"]):
        sys.exit(__doc__)
    with atheris.instrument_imports(include=["probe_proto", "probe_server.intake.grpc_service"]):
        from fuzz import targets

    # libFuzzer never returns, so the folder is left to the system.
    scratch = Path(tempfile.mkdtemp(prefix="probe-fuzz-"))
    for name in ("corpus", "spool"):
        (scratch / name).mkdir()
    target, seeds = {
        "record": (targets.record, targets.record_seeds),
        "spool": (partial(targets.spool_folder, path=scratch / "spool"), targets.spool_seeds),
        "connection": (targets.connection, targets.connection_seeds),
    }[sys.argv[1]]
    for number, seed in enumerate(seeds()):
        (scratch / "corpus" / str(number)).write_bytes(seed)
    limits = ["-timeout=5", "-rss_limit_mb=512", "-max_len=2048", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], *limits, *sys.argv[2:], str(scratch / "corpus")], target)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
