"""What an operator's schema says of its arguments, read alike by the agent and the server."""

from typing import Any


def written_arguments(schema: Any) -> tuple[str, ...]:
    """The names of the arguments that an operator writes, in its `torch.FunctionSchema`'s order."""
    return tuple(argument.name for argument in schema.arguments if _is_written(schema, argument))


def _is_written(schema: Any, argument: Any) -> bool:
    if argument.alias_info is not None and argument.alias_info.is_write:
        return True
    if argument.name == "noise" and schema.name.rstrip("_") == "aten::rrelu_with_noise":
        return True  # Old releases of torch do not mark it.
    # torch_npu's build joins an operator's several outputs into one list, and drops their marks.
    return (
        schema.name.startswith("npu::")
        and argument.name == "out"
        and bool(argument.kwarg_only)
        and str(argument.type) == "List[Tensor]"
    )
