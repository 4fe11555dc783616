"""The transport's CPU time against a bare TLS socket's: python -m benchmarks.transport

Ours is the sidecar and the server's main process, from the ring to the acknowledgement, with the
replay left out by a white list. No content comes twice. Both ends of each are counted.
"""

import json
import os
import socket
import ssl
import tempfile
import time

from benchmarks.measuring import cpu_seconds, serving, spread
from probe_agent import settings
from probe_agent.online.sidecar_client import SidecarClient
from probe_proto.call import Call, Fate, Tensor
from probe_proto.messages import CHUNK_BYTES

ROUNDS = 7
CALLS = 256
TENSOR_BYTES = 2 << 20


def contents():
    data = bytearray(os.urandom(TENSOR_BYTES))
    for _ in range(CALLS):
        data[:16] = os.urandom(16)
        yield data


def ours(server, client):
    def clocks():
        return [cpu_seconds(pid) for pid in (client.process.pid, server.process.pid)]

    before = clocks()
    for data in contents():
        while client.in_flight > 128 << 20:  # The spool is not what is measured.
            time.sleep(0.005)
        client.count(Fate.TAKEN)
        client.send(Call("aten.neg.default", args=(Tensor("uint8", (len(data),), (1,), data),)))
    while client.in_flight:
        time.sleep(0.01)
    return [after - earlier for after, earlier in zip(clocks(), before, strict=True)]


def bare(tls):
    def context(protocol, side):
        made = ssl.SSLContext(protocol)
        made.load_cert_chain(tls / f"{side}.crt", tls / f"{side}.key")
        made.load_verify_locations(tls / "ca.crt")
        made.verify_mode = ssl.CERT_REQUIRED
        return made

    def receive():
        accepted, buffer = listener.accept()[0], bytearray(CHUNK_BYTES)
        with context(ssl.PROTOCOL_TLS_SERVER, "server").wrap_socket(accepted, True) as secure:
            began, left = time.thread_time(), CALLS * TENSOR_BYTES
            while left:
                left -= secure.recv_into(buffer)
            spent.append(time.thread_time() - began)

    spent = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        if not (child := os.fork()):  # Two threads would fight over the GIL.
            client = context(ssl.PROTOCOL_TLS_CLIENT, "client")
            plain = socket.create_connection(listener.getsockname())
            with client.wrap_socket(plain, server_hostname="localhost") as secure:
                for data in contents():
                    secure.sendall(data)
                secure.recv(1)
            os._exit(0)
        receive()
    usage = os.wait4(child, 0)[2]
    return [usage.ru_utime + usage.ru_stime, *spent]


def main():
    with tempfile.NamedTemporaryFile("w", suffix=".json") as config:
        json.dump(
            {"task": "run_ut", "run_ut": {"is_online": True, "white_list": ["npu_none"]}}, config
        )
        config.flush()
        with serving("--config", config.name) as server:
            options = {"server": server.address, "tls_path": server.tls, "job_id": "transport"}
            client = SidecarClient(settings.resolve(options), 0, "none")
            pairs = [(ours(server, client), bare(server.tls)) for _ in range(ROUNDS + 1)][1:]
            client.finish()
            client.drain()
            summary = server.job("transport").summary
    assert summary["counts"]["not_sampled"] == CALLS * (ROUNDS + 1), summary["counts"]
    assert summary["bytes_received"] > CALLS * (ROUNDS + 1) * TENSOR_BYTES
    print(f"Ours against a bare TLS socket: {spread([sum(a) / sum(b) for a, b in pairs])}")
    for side, name in enumerate(["ours", "bare"]):
        ends = [[pair[side][end] * 1e9 / CALLS / TENSOR_BYTES for pair in pairs] for end in (0, 1)]
        print(f"  {name}, s/GB: sender {spread(ends[0], '')}, receiver {spread(ends[1], '')}")


if __name__ == "__main__":
    main()
