import contextlib
import functools
import signal

import pytest
import torch
from hypothesis import settings

from probe_agent import UsageError
from probe_agent.pytorch import compat
from probe_agent.pytorch.online import gate_build
from probe_server.commands import certs
from tests.cann import build
from tests.support import msprobe_files
from tests.support.processes import Server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and so would every process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def gate():
    """Build the native part first, so that no test depends on whether an earlier job has."""
    if not gate_build.library_path().exists():
        with contextlib.suppress(UsageError):
            gate_build.build()
    return gate_build.find()


@pytest.fixture(autouse=True)
def without_compiled_functions():
    """An agent counts steps otherwise, and a dump is incomplete, once the process has one."""
    yield
    if compat.compiled_functions():
        torch.compiler.reset()


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    certs.write(folder)
    return folder


@pytest.fixture
def serve(tls, tmp_path):
    """Return a function that starts a server, which is stopped after the test."""
    servers = []

    def start(*flags, after=None, tls=tls, **options):
        """`after` is a server that has ended, and is to be started again."""
        folder = tmp_path / f"results{len(servers)}"
        servers.append(after.restarted() if after else Server(folder, tls, *flags, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()


@pytest.fixture(scope="session")
def shared_server(tls, tmp_path_factory):
    """One server for many jobs, which spares each test the start of its workers."""
    server = Server(tmp_path_factory.mktemp("shared") / "results", tls)
    yield server
    server.kill()


@pytest.fixture(scope="session")
def npu_environment():
    """Return a function from a chip to the variables that give a job torch_npu and that NPU."""
    if not (build.TORCH_NPU / "torch_npu").is_dir():
        pytest.skip("torch_npu is not installed for the tests; run scripts/setup-npu")
    return functools.cache(functools.partial(build.environment, build.TORCH_NPU))


@pytest.fixture(scope="session")
def with_npu(npu_environment):
    return npu_environment("910B")


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    """The folder of what the real msprobe wrote."""
    return msprobe_files.unpack(tmp_path_factory.mktemp("msprobe"))
