from pathlib import Path

from probe_server.commands import certs
from tests.processes import first_on_path, free_port, run

SIMULATED = first_on_path(Path(__file__).parents[1] / "simulated")


def test_alone_it_brings_its_own_server():
    process = run("probe-agent", "doctor")
    assert process.returncode == 0, process.stdout
    assert "device: cpu" in process.stdout and "0 error, 0 skip" in process.stdout


def test_it_names_a_faulty_kernel_of_the_device(shared_server):
    faulty = {**SIMULATED, "SIMULATED_NPU_FAULT": "npu.npu_swiglu"}
    process = run("probe-agent", "doctor", *shared_server.agent_flags(), env=faulty)
    faults = [line.split()[1] for line in process.stdout.splitlines() if line.startswith("FAULT")]
    assert (process.returncode, faults) == (1, ["npu.npu_swiglu.default:", "check:"])
    assert "device: npu" in process.stdout


def test_it_stops_at_the_first_problem(shared_server, tls, tmp_path):
    certs.write(tmp_path)
    for flags, cause in [
        (["--server", f"127.0.0.1:{free_port()}", "--tls-path", tls], "no server answers"),
        (["--server", shared_server.address, "--tls-path", tmp_path], "does not accept"),
        (["--server", shared_server.address, "--insecure"], "uses TLS"),
    ]:
        process = run("probe-agent", "doctor", *flags)
        last = process.stdout.splitlines()[-1]
        assert process.returncode == 2 and last.startswith("PROBLEM") and cause in last
