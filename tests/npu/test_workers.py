"""A pool's worker on the real torch_npu, whose copies arrive after its last call."""

from tests.support.processes import script

JOB = """
    import multiprocessing, torch

    def serve():
        import torch_npu

        torch.nn.Linear(4, 4).npu()(torch.ones(2, 4).npu()).exp().sigmoid()
        torch.npu.synchronize()

    with multiprocessing.Pool(1) as pool:
        pool.apply(serve)
"""


def test_a_terminated_worker_has_sent_its_last_calls(shared_server, npu_environment, tmp_path):
    path = script(tmp_path, JOB)
    _, results = shared_server.check(path, "--coverage", "all", env=npu_environment("910B"))
    assert (results.summary["gaps"], results.steps_of("aten.sigmoid.default")) == ([], [0])
