"""A real Ray cluster that stays on loopback."""

import contextlib
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.processes import ENVIRONMENT, wait_for

SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray to 127.0.0.1.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # Other tests may fill the machine.
    "RAY_health_check_period_ms": "1000",
    "RAY_gcs_server_request_timeout_seconds": "60",
}
# Even with the dashboard and usage stats off, the head's API server asks the clouds' metadata
# services where it is running. So it is never started.
_NODE = """
import json, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

assert Node.start_api_server
Node.start_api_server = lambda *args, **kwargs: None
given = json.loads(sys.argv[1])
usual = RayParams(
    node_ip_address="127.0.0.1", object_store_memory=200 << 20, include_dashboard=False,
    no_monitor=True, include_log_monitor=False, dashboard_agent_listen_port=0, **given,
)
node = Node(usual, head="gcs_address" not in given)
print("ready at", node.gcs_address, flush=True)
signal.pause()
"""


class Cluster:
    def __init__(self, **environment):
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.environment = {**SETTINGS, **token, **environment}
        self._folder = Path(tempfile.mkdtemp(prefix="ray"))  # A socket's path must be short.
        self.address = None
        self.nodes = []

    def add_node(self, cpus, gpus=0, **environment):
        """The first is the head."""
        given = {"num_cpus": cpus, "num_gpus": gpus, "temp_dir": str(self._folder)}
        if self.nodes:
            given["gcs_address"] = self.address
        with (log := self._folder / f"node{len(self.nodes)}.log").open("w") as output:
            node = subprocess.Popen(
                [sys.executable, "-c", _NODE, json.dumps(given)],
                env={**ENVIRONMENT, **self.environment, **environment},
                cwd=self._folder,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.nodes.append(node)
        wait_for(lambda: re.search("ready at .*\n", log.read_text()) or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        self.address = log.read_text().partition("ready at ")[2].split()[0]
        return node

    def processes(self, node):
        """Return the ids of its processes, each before its children."""
        found = [node.pid]
        for pid in found:
            for thread in Path(f"/proc/{pid}/task").glob("*"):
                with contextlib.suppress(OSError):
                    found += map(int, (thread / "children").read_text().split())
        return found

    def cut_power(self, node):
        if node.poll() is None:
            for pid in self.processes(node):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            node.wait()

    def close(self):
        for node in reversed(self.nodes):
            self.cut_power(node)
        shutil.rmtree(self._folder, ignore_errors=True)
