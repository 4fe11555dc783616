"""`--fallback compiled.NAME`: has `torch.compile` run a graph's operators one by one."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from probe_agent.pytorch import compat
from probe_agent.pytorch.distributed import find_rank
from probe_agent.runtime import log
from probe_agent.runtime.after_import import when_imported
from probe_agent.runtime.patches import Function, Patch

_GRAPH = re.compile(r"compiled\.graph_(\d+)(\.backward)?")


def eager(module: Any, example_inputs: Any) -> Any:
    """The backend. Dynamo names it after this function."""
    return module.forward


@contextmanager
def uncompiled(names: Sequence[str]) -> Iterator[None]:
    """Leave the graphs named to `eager`, among those that are compiled from now on.

    A generated kernel stands for all graphs, since its name does not tell which it will be in.
    """
    frames = {int(found[1]) if (found := _GRAPH.fullmatch(name)) else None for name in names}
    replaced: set[object] = set()
    ended = False

    def wrap(original: Function) -> Function:
        def call_user_compiler(output: Any, *args: Any, **kwargs: Any) -> Any:
            frame = getattr(getattr(output, "dynamo_compile_id", None), "frame_id", None)
            if not (ended or output.export) and frames & {frame, None}:
                output.compiler_fn = eager
                if (which := "every graph" if None in frames else f"graph_{frame}") not in replaced:
                    replaced.add(which)
                    _say(f"--fallback leaves {which} uncompiled, which changes the job's results")
            return original(output, *args, **kwargs)

        return call_user_compiler

    def patch() -> None:
        if not ended and (owner := compat.loaded(f"{compat.DYNAMO}.output_graph", "OutputGraph")):
            (applied := Patch(owner, "call_user_compiler", wrap)).apply()
            undo.callback(applied.undo)

    with ExitStack() as undo:
        when_imported(compat.DYNAMO, patch)
        try:
            yield
        finally:
            ended = True
            if not replaced and compat.loaded(compat.DYNAMO, "config"):  # A launcher has none.
                _say(f"--fallback {names[0]} changed nothing: the job compiled no such graph")


def _say(text: str) -> None:
    log.say(text, find_rank().number)
