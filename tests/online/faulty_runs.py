"""Meets each planted fault in turn, in one process, which spares the tests a start of torch each.

check SERVER TLS JOB   trains under an agent, as the job `JOB-<fault>`
reproduce JSON         runs each fault's reproducer without the fault and with it
"""

import json
import runpy
import sys

from probe_agent import Agent
from tests.support import decoder_job
from tests.support.faulty_kernels import FAULTS, FLIP_PERIOD, planted


def check(server, tls, job):
    for fault in FAULTS:
        print(f"planting {fault}", file=sys.stderr, flush=True)
        with Agent(server, tls, job_id=f"{job}-{fault}", coverage="all"):
            decoder_job.train(2 if fault == "flipped_bit" else 1, fault=fault)


def reproduce(scripts):
    statuses = {}
    for fault, script in json.loads(scripts).items():
        sys.argv[1:] = ["--repeat", str(FLIP_PERIOD)] if fault == "flipped_bit" else []
        main = runpy.run_path(script)["main"]
        without = main()
        with planted(fault):
            statuses[fault] = without, main()
    print(json.dumps(statuses))


if __name__ == "__main__":
    {"check": check, "reproduce": reproduce}[sys.argv[1]](*sys.argv[2:])
