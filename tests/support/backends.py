"""Backends of `torch.compile` whose kernels pass no hook, and the rows that their graphs get."""

import shutil

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import _disable_current_modes

needs_inductor = pytest.mark.skipif(not shutil.which("g++"), reason="it needs a C++ compiler")


def hidden(graph, inputs=(), swap=()):
    """It hides every kernel, and may put one function in another's place."""
    for node in graph.graph.nodes:
        node.target = dict(swap).get(node.target, node.target)
    graph.recompile()

    def run(*args):
        with _disable_current_modes():
            return graph(*args)

    return run


def piecewise(graph, inputs=(), swap=()):
    """It leaves to the dispatcher what is random or not ATen's, as vLLM's does attention."""

    class Pieces(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            tags = getattr(target, "tags", ())
            if getattr(target, "namespace", "aten") != "aten" or any(
                "seed" in str(t) for t in tags
            ):
                return target(*args, **kwargs)
            with _disable_current_modes():
                return dict(swap).get(target, target)(*args, **kwargs)

    return lambda *args: Pieces(graph).run(*args)


def ahead_of_time(forward=(), backward=(), compiler=hidden):
    def with_swap(swap):
        return lambda graph, inputs: make_boxed_func(compiler(graph, inputs, swap))

    return aot_autograd(
        fw_compiler=with_swap(forward),
        bw_compiler=with_swap(backward),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )


def rows(agent, prefix="compiled."):
    return [row for row in agent.results.details() if row["Operator"].startswith(prefix)]


def blamed(agent):
    """Return them without the graphs' numbers."""
    return sorted({name.translate(dict.fromkeys(b"0123456789")) for name in agent.results.blamed})
