"""A stand-in for CANN, under which the real torch_npu binary runs without an NPU.

    python -m tests.cann [--chip 910B|950|910] [--fault aclnnRmsNorm] -- python job.py

The dispatcher's registrations, the schemas, derivatives, wrappers, allocator and task queue are the
vendor's. `runtime` stands in for CANN's libraries, and `kernels` for its kernels, which run in the
process of `device`. `registry` says how to write one.

A fault is planted by `CANN_FAULT=FAULT,...`, or for a block by `with control.planted(FAULT)`:

    aclnnRmsNorm          Its first output is 3% too large, in any version (`V2`) of it.
    ApplyAdamW            The same in an aclop operator.
    aclnnRmsNorm:1.001@1  Its second output is multiplied by 1.001.
    aclnnExp:crash        It fails, which the job hears at its next wait or query of an event.
    aclnnExp:stray        It also clears the element after its output.
    aclnnExp:clobber      It also clears its first input.
    aclnnGather:misindex  It takes each index for 40 more.
    aclnnMatmul:hf32      It cuts its factors to HF32, whatever it was asked for.
    replayed/aclnnExp     The fault is only in the kernel's launches that a device graph replays.
    HcclAllReduce         What this rank receives is 3% too large. Moved 16-bit data is cleared.

Ranks on one host can use the backend `hccl`. `ASCEND_RT_VISIBLE_DEVICES=0,1` gives two devices.
"""
