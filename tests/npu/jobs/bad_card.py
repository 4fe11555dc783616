"""One rank on an NPU, which repeats a product until the server has asked for it and has let go.

It prints what the reruns did to the job. Before that, it trains with every operator suspect.
"""

import json
import sys
import time
from unittest import mock

import torch
import torch_npu  # noqa: F401

from probe_agent import Agent
from probe_agent.online.findings_log import FindingsLog
from probe_agent.online.task import current_task
from tests.cann import control
from tests.npu.jobs import training
from tests.npu.jobs.lagging import deliver, stalled

SUSPECTS = [
    *("aten.matmul.default", "aten.matmul_backward.default", "aten.mm.default", "aten.mul_.Tensor"),
    *("npu.npu_rms_norm.default", "npu.npu_rms_norm_backward.default", "npu.npu_swiglu.default"),
    *("npu.npu_rotary_mul.default", "npu.npu_rotary_mul_backward.default"),
    "npu.npu_fusion_attention_v3.default",
]


def train():
    return training.train("llama", "bfloat16", "npu", steps=1)


def state():
    return torch.npu.get_rng_state().tolist(), torch.npu.max_memory_allocated()


def main(server, tls, job, fault):
    unchecked, deadline = train(), time.monotonic() + 240
    with (
        mock.patch("probe_agent.online.scrutiny.BURST_SECONDS", 1000),  # The stand-in is slow.
        mock.patch("probe_agent.online.scrutiny.MOST_SECONDS", 1000),
        mock.patch("probe_agent.pytorch.online.reruns._MOST_RUNS", 2),
        Agent(server, tls, job_id=job, coverage="all") as agent,
    ):
        with mock.patch.object(FindingsLog, "suspects", SUSPECTS):
            facts = {"same_weights": train() == unchecked, "waits": 0, "kernels": 0}
        findings = current_task().sidecar.findings
        a, b = torch.randn(2, 8, 16, generator=torch.Generator().manual_seed(len(fault))).npu()
        deliver()
        before, was_asked = state(), False
        with control.planted(fault):
            while time.monotonic() < deadline and (findings.suspects or not was_asked):
                was_asked, kernels = bool(findings.suspects), control.counters().kernels
                with stalled() as waits:
                    torch.mm(a, b.T)
                facts["waits"] += waits[0]
                facts["kernels"] = max(facts["kernels"], control.counters().kernels - kernels)
                agent.step()
                time.sleep(0.05)
        facts["same_state"] = state() == before
    print(json.dumps(facts))


if __name__ == "__main__":
    main(*sys.argv[1:])
