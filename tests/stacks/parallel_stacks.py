"""Trains with DeepSpeed and megatron-core on gloo, and prints each rank's digests of its weights.

    torchrun --nproc-per-node N -m tests.stacks.parallel_stacks STACK:DTYPE[:OPERATOR]...

With an operator of `c10d`, what the last rank receives from it is 5% too large.
The models have no layer norm, whose bfloat16 backward is truly wrong on the CPU.
"""

import contextlib
import hashlib
import json
import os
import sys
from functools import partial
from unittest import mock

import torch
from torch import distributed, nn

from tests.collectives import calls
from tests.support.processes import end_if_stuck

STEPS, WIDTH, LENGTH, WORDS = 2, 32, 8, 64


def zero(stage, dtype):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # It would compile an all-reduce for inference.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    model = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 47), nn.SiLU(), nn.Linear(47, WIDTH))
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 2000,
            "stage3_param_persistence_threshold": 40,
        },
    }
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    torch.manual_seed(distributed.get_rank())
    for _ in range(STEPS):
        engine.backward(engine(torch.randn(4, WIDTH).to(dtype)).float().square().mean())
        engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        weights = [weight.detach().clone() for weight in model.parameters()]
    engine.destroy()
    return weights


@contextlib.contextmanager
def without_cuda():
    """Send to the host what megatron-core puts on the current CUDA device."""
    from megatron.core.tensor_parallel import random

    def zeros(*args, device=None, original=torch.zeros, **kwargs):
        return original(*args, **kwargs)

    with (
        mock.patch.multiple(torch.cuda, current_device=lambda: "cpu", synchronize=lambda: None),
        mock.patch.object(random.CudaRNGStatesTracker, "fork", lambda *_: contextlib.nullcontext()),
        mock.patch.object(torch, "zeros", zeros),
    ):
        yield


def gpt(dtype, tensor, pipeline):
    from megatron.core import parallel_state
    from megatron.core.distributed import (
        DistributedDataParallel,
        DistributedDataParallelConfig,
        finalize_model_grads,
    )
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import TransformerConfig

    config = TransformerConfig(
        num_layers=pipeline,
        hidden_size=WIDTH,
        num_attention_heads=4,
        tensor_model_parallel_size=tensor,
        pipeline_model_parallel_size=pipeline,
        normalization="RMSNorm",
        use_cpu_initialization=True,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        finalize_model_grads_func=finalize_model_grads,
    )
    model = GPTModel(
        config,
        gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm"),
        WORDS,
        LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    )
    settings = DistributedDataParallelConfig(overlap_grad_reduce=True, bucket_size=4000)
    wrapped = DistributedDataParallel(config, settings, model.to(dtype))
    config.no_sync_func = wrapped.no_sync
    return wrapped


def predict(batches, model):
    tokens = next(batches)
    positions = torch.arange(LENGTH).expand_as(tokens)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    return model(tokens, positions, future, labels=tokens.roll(-1, 1)), lambda y: (y.mean(), {})


def megatron(dtype, tensor=1, pipeline=1):
    """The ranks that are left over are data-parallel."""
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel import get_forward_backward_func

    with without_cuda():
        parallel_state.initialize_model_parallel(tensor, pipeline)
        model = gpt(dtype, tensor, pipeline)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        torch.manual_seed(parallel_state.get_data_parallel_rank())
        for _ in range(STEPS):
            model.zero_grad_buffer()
            get_forward_backward_func()(
                forward_step_func=predict,
                data_iterator=iter(torch.randint(WORDS, (2, 2, LENGTH))),
                model=model,
                num_microbatches=2,
                seq_length=LENGTH,
                micro_batch_size=2,
            )
            for weight in model.parameters():
                weight.grad = weight.main_grad.to(dtype, copy=True)
            optimizer.step()
            optimizer.zero_grad()
        parallel_state.destroy_model_parallel()
    return list(model.parameters())


STACKS = {
    **{f"zero{stage}": partial(zero, stage) for stage in (1, 2, 3)},
    "megatron_data": megatron,
    "megatron_tensor": partial(megatron, tensor=2),
    "megatron_pipeline": partial(megatron, pipeline=2),
}


def too_large(damage):
    return damage.right * 1.05 if damage.right.is_floating_point() else damage.right


def digest(run):
    end_if_stuck()
    stack, dtype, *operator = run.split(":")
    torch.manual_seed(0)
    with contextlib.ExitStack() as faults:
        if operator and distributed.get_rank() == distributed.get_world_size() - 1:
            faults.enter_context(calls.planted(*operator, too_large, torch.empty(0)))
        weights = STACKS[stack](getattr(torch, dtype))
    data = b"".join(weight.detach().float().numpy().tobytes() for weight in weights)
    return hashlib.sha256(data).hexdigest()


if __name__ == "__main__":
    end_if_stuck()
    distributed.init_process_group("gloo")
    result = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # DeepSpeed logs to the standard output.
    everyones = [None] * distributed.get_world_size()
    distributed.all_gather_object(everyones, {run: digest(run) for run in sys.argv[1:]})
    if distributed.get_rank() == 0:
        print(json.dumps(everyones), file=result, flush=True)
    distributed.destroy_process_group()
