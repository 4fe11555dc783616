"""A job in which MindSpore's capture fails as it begins, inside one of the job's calls."""

import importlib
import os
import sys

import mindspore as ms
from mindspore import mint

import probe_agent
from probe_agent.mindspore import online

where, server, tls, job = sys.argv[1:]
x = ms.Tensor([-2.0])
if where == "beside torch":
    importlib.import_module("torch")

with probe_agent.Agent(server=server, tls_path=tls, job_id=job, coverage="all") as agent:
    online.OnlineTask = None
    if where == "in a forked child":
        if not (child := os.fork()):
            os._exit(int(mint.abs(x).asnumpy()[0] != 2))
        assert os.waitpid(child, 0)[1] == 0
    result = mint.abs(x).asnumpy().tolist()
print(result, agent.complete)
