"""`--ray`, on a real cluster of two nodes."""

import signal
import sys
from contextlib import closing
from importlib import util

import pytest

from probe_proto.errors import UsageError
from probe_server.workers.ray import pool
from tests.server.workers import crashing_plugin
from tests.support import processes
from tests.support.parts import gathered
from tests.support.processes import free_port, wait_for
from tests.support.ray_nodes import Cluster
from tests.support.wire import Connection, deliver, ending, negation

needs_ray = pytest.mark.skipif(not util.find_spec("ray"), reason="the ray extra is not installed")


@needs_ray
def test_a_lost_node_costs_no_verdict_and_a_call_that_crashes_all_is_one_skip(
    serve, call, tmp_path, monkeypatch
):
    with closing(Cluster(PYTHONPATH=crashing_plugin.install(tmp_path))) as ray:
        for name, value in ray.environment.items():
            monkeypatch.setitem(processes.ENVIRONMENT, name, value)
        head, other = ray.add_node(cpus=1), ray.add_node(cpus=1)
        server = serve("--ray", ray.address, "--workers", 2, "--save-error-data")

        (gate := tmp_path / "gate").mkdir()
        small, large = negation(result=2.0), negation("Torch.neg.1", size=3 << 20)
        data = crashing_plugin.record("wait", gate) * 2 + (call + small) * 4 + large + ending(11)
        with Connection(server, job="midway") as connection:
            connection.send(data)
            wait_for(lambda: len(crashing_plugin.worker_ids(gate)) == 2)
            for node in head, other:
                assert set(ray.processes(node)) & set(crashing_plugin.worker_ids(gate))
            ray.cut_power(other)
            (gate / "go").touch()
            connection.finish(len(data))
        job = server.job("midway")
        statuses = [row["Status"] for row in job.details()]
        assert statuses == ["pass"] * 2 + ["pass", "error"] * 4 + ["pass"]
        assert "its calls are replayed elsewhere" in server.output
        (finding,) = job.summary["findings"]
        assert (server.folder / finding["reproducer"]).is_file() and not finding["unsaved"]
        # Were the nodes to write too, on the disk that they share here, there would be more.
        assert len(list(job.folder.glob("ut_error_data*/**/*.json"))) == 4

        with Connection(server, job="joined", world_size=2) as first:
            first.send(data := gathered(0) + ending(1))
            next(first.acks)
            deliver(server, gathered(1, wrong=True) + ending(1), job="joined", rank=1)
            first.finish(len(data))
        assert [finding["ranks"] for finding in server.job("joined").summary["findings"]] == [[1]]

        (graves := tmp_path / "graves").mkdir()
        deliver(
            server, call + crashing_plugin.record("crash", graves) + call + ending(3), job="crash"
        )
        before, crashed, after = server.job("crash").details()
        assert [row["Status"] for row in (before, crashed, after)] == ["pass", "SKIP", "pass"]
        assert "crashed" in crashed["Message"] and len(crashing_plugin.worker_ids(graves)) >= 2

        ray.cut_power(head)
        deliver(server, call * 3 + ending(3), job="alone")
        assert server.job("alone").summary["counts"]["pass"] == 3
        server.process.send_signal(signal.SIGTERM)
        assert server.wait() == 1


@needs_ray
@pytest.mark.parametrize(
    ("address", "remedy"),
    [
        ("127.0.0.1:{port}", "no cluster answers at 127.0.0.1"),
        ("ray://127.0.0.1:{port}", "the head's HOST:PORT"),
        ("127.0.0.1", "the head's HOST:PORT"),
    ],
)
def test_an_address_that_leads_to_no_cluster(address, remedy):
    with pytest.raises(UsageError, match=remedy):
        pool.reach(address.format(port=free_port()))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(UsageError, match=r"\[ray\]"):
        pool.reach("auto")


@pytest.mark.parametrize(
    ("has", "gpus", "workers", "device", "remedy"),
    [
        ("no npu-probe", 0, None, "cpu", "node 127.0.0.1 has no npu-probe; install"),
        ("npu-probe 0.0.1", 0, None, "cpu", "has npu-probe 0.0.1; install"),
        (None, 0, None, "cuda", "has a GPU; use --device cpu"),
        (None, 0, 9, "cpu", "the cluster has 8 CPUs"),
    ],
)
def test_a_cluster_that_cannot_run_the_workers(has, gpus, workers, device, remedy):
    node = {"address": "127.0.0.1", "cpus": 8, "gpus": gpus, "has": has or pool.release()}
    with pytest.raises(UsageError, match=remedy):
        pool.plan([node], workers, device)


@pytest.mark.parametrize(
    ("workers", "device", "expected"),
    [(None, "cpu", (32, 0)), (None, "cuda", (2, 1)), (5, "cuda", (5, 0.3333))],
)
def test_workers_are_spread_over_the_clusters_gpus(workers, device, expected):
    node = {"address": "127.0.0.1", "cpus": 20, "gpus": 0, "has": pool.release()}
    assert pool.plan([node, {**node, "gpus": 2}], workers, device) == expected
