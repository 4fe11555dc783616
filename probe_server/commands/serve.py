"""`probe-server`."""

from __future__ import annotations

import argparse
import asyncio
import os
import re
import stat
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from probe_proto import command_line, config, tls
from probe_proto.address import Address, parse_host, parse_port
from probe_proto.errors import UsageError
from probe_proto.indices import Indices
from probe_proto.messages import DEFAULT_PORT
from probe_server.commands.preflight import SERVER, require, writable_folder
from probe_server.limits import Limits
from probe_server.report import answer, api_filter
from probe_server.verdict.outcome import Method

if TYPE_CHECKING:
    from probe_server.server.main import ServerSettings

_MOST_WORKERS = 1024
_HIGHEST_RANK = 1_000_000


def _parser() -> argparse.ArgumentParser:
    parser = command_line.Parser(
        "probe-server", "Replay the calls that agents send, and report the kernels that are wrong."
    )
    add = parser.add_argument
    add("--tls-path", metavar="DIR", help="folder with ca.crt, server.crt and server.key")
    add("--host", help="default: every interface, or 127.0.0.1 with --insecure")
    add("--port", help=f"default: {DEFAULT_PORT}; 0 takes any free port")
    add("-o", "--out-path", metavar="DIR", default="probe-results", help="default: %(default)s")
    add(
        "--rank-list",
        metavar="0,1",
        help="serve these ranks of one job, and exit when they have finished (default: serve many "
        "jobs, a subfolder each, until stopped)",
    )
    add(
        "--nfs-path",
        metavar="DIR",
        help="check the calls in this shared folder or spool; without --tls-path or --insecure, "
        "no port is opened for agents",
    )
    add(
        "--device",
        metavar="cpu|cuda[:N]",
        default="cpu",
        help="where to replay: cuda is every visible GPU, and cuda:0,2 a list (default: cpu)",
    )
    add("--workers", metavar="N", help="replay processes (default: one a core, at most 8)")
    add("--ray", metavar="ADDRESS", help="replay on this Ray cluster: its HOST:PORT, or auto")
    add("--standard", metavar="msprobe", default="probe", help="give msprobe's two-way verdict")
    add("--three-way", action="store_true", help="also write msprobe's api_precision_compare CSVs")
    answer.add_accept_flag(parser)
    add("--save-error-data", action="store_true", help="keep the tensors of every failing call")
    add("--config", metavar="FILE", help="msprobe's config.json; flags override its run_ut section")
    add("--insecure", action="store_true", help="accept plaintext from anyone who can connect")
    add("--health-port", metavar="P", help="answer gRPC health checks on --host, in plaintext")
    add("--metrics-port", metavar="P", help="serve Prometheus metrics on --host, in plaintext")
    add("--replay-mib", metavar="N", help="the most memory for one replay (default: half of all)")
    add(
        "--call-seconds", metavar="N", help="then a large call is left partly checked (default: 60)"
    )
    add("--replay-seconds", metavar="N", help="for a replay without progress (default: 600)")
    add("--rank-seconds", metavar="N", help="the wait for a vanished or failed rank (default: 60)")
    add("--max-streams", metavar="N", help="the most ranks at once (default: 4096)")
    return parser


def main() -> int:
    flags = _parser().parse_args()
    require(*SERVER)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # It would log every refused handshake.
    from probe_server.server.main import serve

    return asyncio.run(serve(_settings(flags)))


def _settings(flags: argparse.Namespace) -> ServerSettings:
    from probe_server.intake.grpc_service import check_address
    from probe_server.server.main import ServerSettings
    from probe_server.workers.ray import pool

    section, known_faults = _read_config(flags.config), answer.parse_accepted(flags.accept)

    def choose(key: str, default: object) -> tuple[object, str]:
        """Return a setting's value, and its name where it was given."""
        if (value := getattr(flags, key)) is not None:
            return value, f"--{key.replace('_', '-')}"
        value = section.get(key)
        return default if value in (None, "", -1) else value, section.where(key)

    shared, shared_name = choose("nfs_path", "")
    listens = not shared or bool(flags.tls_path or flags.insecure)
    credentials = _credentials(flags, section) if listens else None
    host = parse_host(*choose("host", "0.0.0.0" if credentials else "127.0.0.1"))
    ports = {
        "--port": choose("port", DEFAULT_PORT) if listens else (None, ""),
        "--health-port": (flags.health_port, "--health-port"),
        "--metrics-port": (flags.metrics_port, "--metrics-port"),
    }
    addresses = {
        flag: Address(host, parse_port(port, name, lowest=0))
        for flag, (port, name) in ports.items()
        if port is not None
    }
    rank_list = Indices.parse(*choose("rank_list", None))
    if any(last > _HIGHEST_RANK for _, last in rank_list.ranges):
        raise UsageError(f"the rank list goes above {_HIGHEST_RANK:,}; name the ranks that run")
    standard = config.parse_choice(flags.standard, ("probe", "msprobe"), "--standard")
    method = Method(standard, flags.three_way, _devices(flags.device, flags.ray is not None))
    if flags.call_seconds is not None:
        seconds = config.parse_count(flags.call_seconds, "--call-seconds", 0, 10**8)
        method = replace(method, call_seconds=seconds)
    workers, names = _workers(flags.workers, method.device), api_filter.from_config(section)
    limits, nfs_path = _limits(flags), _shared_folder(shared, shared_name)
    ray = None if flags.ray is None else pool.reach(flags.ray)
    for flag, address in addresses.items():
        check_address(address, flag)
    return ServerSettings(
        address=addresses.get("--port"),
        credentials=credentials,
        nfs_path=nfs_path,
        output=writable_folder(flags.out_path, "-o"),
        rank_list=rank_list,
        workers=workers,
        ray=ray,
        method=method,
        api_filter=names,
        limits=limits,
        health=addresses.get("--health-port"),
        metrics=addresses.get("--metrics-port"),
        error_data=flags.save_error_data,
        accepted=known_faults,
    )


def _limits(flags: argparse.Namespace) -> Limits:
    given = {}
    for name, flag, text, least, unit in (
        ("replay_bytes", "--replay-mib", flags.replay_mib, 256, 1 << 20),
        ("replay_seconds", "--replay-seconds", flags.replay_seconds, 2, 1),
        ("rank_seconds", "--rank-seconds", flags.rank_seconds, 1, 1),
        ("streams", "--max-streams", flags.max_streams, 1, 1),
    ):
        if text is not None:
            given[name] = config.parse_count(text, flag, least, 10**8) * unit
    return Limits(**given)


def _shared_folder(value: object, name: str) -> Path | None:
    """Check the folder. It is not made here, or a misspelt spool would be awaited for ever."""
    if not value:
        return None
    if not isinstance(value, str) or not os.path.isdir(folder := os.path.expanduser(value)):
        raise UsageError(f"{name}: {value} is not a folder; make or mount it, or check the path")
    if not os.access(folder, os.R_OK | os.X_OK):
        raise UsageError(f"{name}: cannot read {value}; run the server as the user who owns it")
    return Path(folder)


def _read_config(path: str | None) -> config.Section:
    if path is None:
        return config.Section(Path(), "run_ut", {"tls_path": ""})
    root = config.load(path)
    section = root.section("acc_check" if root.get("run_ut") is None else "run_ut")
    for remark in (*root.remarks(), *section.remarks()):
        print(f"probe-server: {remark}", file=sys.stderr)
    if Path(section.text("error_data_path")) != Path():
        where = section.where("error_data_path")
        print(f"probe-server: {where} has no effect; error data goes under -o", file=sys.stderr)
    if not section.flag("is_online"):
        raise UsageError(f'{path} does not ask for a server; set "is_online": true in "run_ut"')
    return section.overridden(insecure=root.flag("insecure") or None)


def _credentials(flags: argparse.Namespace, section: config.Section) -> tls.Credentials | None:
    if flags.tls_path and flags.insecure:
        raise UsageError("--tls-path and --insecure conflict; give one")
    if flags.insecure or (section.flag("insecure") and not flags.tls_path):
        return None
    if folder := flags.tls_path or section.text("tls_path", "./"):
        credentials = tls.load(Path(folder).expanduser(), "server")
        if (key := Path(folder, "server.key").expanduser()).stat().st_mode & stat.S_IROTH:
            print(f"probe-server: anyone here can read {key}; run chmod 600 on it", file=sys.stderr)
        return credentials
    raise UsageError(
        "anyone could connect, and tensors would travel unencrypted; give --tls-path a folder made "
        "by `probe certs`, or accept plaintext with --insecure"
    )


def _workers(text: str | None, device: str) -> int | None:
    if text is None:
        return None
    count = config.parse_count(text, "--workers", 1, _MOST_WORKERS)
    if count < (gpus := len(device.split(","))):
        raise UsageError(f"--workers {count} would leave some of {gpus} GPUs idle; name fewer")
    return count


def _devices(text: str, on_ray: bool) -> str:
    """Return `cpu`, or each GPU by its number: `cuda:0,cuda:2`."""
    names = re.sub(r"\s*,\s*", ",", text.strip().lower())
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,4}(,(cuda:)?[0-9]{1,4})*)?", names):
        raise UsageError(f"--device is {text!r}; give cpu, cuda, cuda:N or a list like cuda:0,2")
    numbers = [int(number) for number in re.findall(r"\d+", names)]
    if on_ray and numbers:
        raise UsageError("Ray chooses each worker's GPU; give --device cuda, with no number")
    if on_ray or names == "cpu":
        return names
    import torch

    if max(numbers, default=0) >= (found := torch.cuda.device_count()):
        remedy = f"the last is cuda:{found - 1}" if found else "use --device cpu"
        raise UsageError(f"--device is {text}, but torch finds {found} GPUs; {remedy}")
    return ",".join(f"cuda:{number}" for number in dict.fromkeys(numbers or range(found)))


if __name__ == "__main__":
    sys.exit(command_line.run("probe-server", main))
