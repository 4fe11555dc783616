"""The jobs of `left_on`, which know nothing of npu-probe: long_job.py JOB COUNT [FAULT_SECONDS]

A job trains a decoder for COUNT steps, or serves COUNT requests through transformers' `generate`.
After FAULT_SECONDS of that its `mm`, or one generated kernel, turns 0.1% wrong. It prints JSON:
when the fault began, and at its end a digest of its weights or tokens, with its own times.
"""

import contextlib
import hashlib
import json
import sys
import time

import torch

from tests.support import decoder_job
from tests.support.faulty_kernels import Fault, planted

FAULT = Fault(torch.ops.aten.mm.default, lambda right, a, b: right(a, b) * 1.001)


def training(size, compiled=False):
    shape = decoder_job.SIZES[size]
    model = decoder_job.Decoder(shape, recomputes=False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    model = torch.compile(model) if compiled else model

    def step():
        ids = torch.randint(decoder_job.WORDS, (shape.batch, shape.tokens + 1))
        (loss := model(ids)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    if compiled:
        step()  # Compiling is no part of the time by which a run's length is chosen.
    return step


def serving(model):
    @torch.inference_mode()
    def request():
        prompt = torch.randint(256, (1, int(torch.randint(4, 48, ()))))
        options = {"max_new_tokens": 16, "min_new_tokens": 16, "do_sample": False}
        mask = torch.ones_like(prompt)
        return model.generate(prompt, attention_mask=mask, pad_token_id=0, **options).tolist()

    return request


def serving_tiny():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2,
    )  # fmt: skip
    return serving(transformers.LlamaForCausalLM(config).eval())


def serving_smollm():
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return serving(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))


JOBS = {
    "train-tiny": lambda: training("tiny"),
    "train-medium": lambda: training("medium"),
    "train-compiled": lambda: training("small", compiled=True),
    "serve-tiny": serving_tiny,
    "serve-smollm": serving_smollm,
}


def blamed_for(name):
    """Return how the operator begins that the job's fault is in."""
    return "compiled.cpp" if name == "train-compiled" else str(FAULT.operator)


def plant(name, stack):
    if name != "train-compiled":
        stack.enter_context(planted(FAULT))
        return
    from tests.support import compiled_job

    kernel = next(kernel for kernel in compiled_job.generated_kernels() if "silu" in kernel[1])
    stack.enter_context(compiled_job.planted(*kernel, factor=1.001))


def main():
    name, count, *fault = sys.argv[1:]
    torch.manual_seed(0)
    work, digest, began = JOBS[name](), hashlib.sha256(), time.time()
    with contextlib.ExitStack() as stack:
        for _ in range(int(count)):
            if fault and time.time() - began > float(fault[0]):
                plant(name, stack)
                print(json.dumps({"fault": time.time()}), flush=True)
                fault = []
            digest.update(repr(work()).encode())
    times = {"began": began, "ended": time.time(), "cpu": time.process_time()}
    print(json.dumps({"digest": digest.hexdigest(), **times}))


if __name__ == "__main__":
    main()
