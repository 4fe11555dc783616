"""What happens when calls cannot be delivered: the losses, and the delay to the job's exit."""

import os
import signal
import time

from tests.support.processes import free_port, wait_for


def losses(rig, steps=15, width=512):
    plain = rig.train(width=width).finish(steps)
    for fault in ("sidecar killed", "spool full"):
        server = rig.serve("--rank-list", "0,1", "--rank-seconds", 30)
        small = ["--memory-mib", 72, "--spool-mib", 32] * (fault == "spool full")
        job = rig.train([*server.agent_flags(), *small], width=width)
        job.reach(1)
        wait_for(lambda server=server: len(list(server.folder.glob("*_details_*"))) == 2)
        if small:
            server.process.send_signal(signal.SIGSTOP)
            job.reach(steps - 1)
            server.process.send_signal(signal.SIGCONT)
            wait_for(lambda server=server: all(len(server.details(r)) > 100 for r in (0, 1)), 600)
        else:
            os.kill(job.sidecars[0], signal.SIGKILL)
        assert job.finish(steps) == plain, "the weights differ from a plain run's"
        assert server.wait() == 3 and job.notices and server.summary["gaps"]
        assert server.summary["counts"]["lost"] or not small
        print(f"{fault}: the weights equal a plain run's, and the server exits with 3")
        print(f"  server: {server.summary['gaps']}, {server.summary['counts']}")
        print(*(f"  {line}" for line in job.notices), sep="\n")


def exits(rig, steps=40, width=512):
    """Each job ends soon after its fault begins. Without a server, its memory is full by then."""

    def seconds_to_exit(flags, freeze=lambda job: None):
        job = rig.train(flags, ranks=1, width=width)
        job.reach(1)
        time.sleep(2 * bool(flags))
        frozen = freeze(job)
        job.allow(1 if frozen == "sidecar" else steps, last=True)
        wait_for((job.folder / "weights0").exists)
        began = time.monotonic()
        assert job.process.wait(120) == 0
        return time.monotonic() - began, job

    server = rig.serve()

    def freeze_sidecar(job):
        os.kill(job.sidecars[0], signal.SIGSTOP)
        return "sidecar"

    plain, _ = seconds_to_exit([])
    for name, flags, *freeze in (
        ("no server", ["--server", f"127.0.0.1:{free_port()}", "--tls-path", rig.tls]),
        ("frozen sidecar", server.agent_flags(), freeze_sidecar),
        (
            "frozen server",
            server.agent_flags(),
            lambda _: server.process.send_signal(signal.SIGSTOP),
        ),
    ):
        seconds, job = seconds_to_exit(flags, *freeze)
        spooled = sum(path.stat().st_size for path in job.folder.glob("spool/*/*"))
        print(f"{name}: {seconds - plain:.1f} s late, {spooled / 1e6:.0f} MB spooled")
        print(*(f"  {line}" for line in job.notices), sep="\n")
        assert seconds - plain <= 30
