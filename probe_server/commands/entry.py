"""The entry points of `probe` and `probe-server`.

They import their commands late. A dependency that fails to load then gives status 2, where Python
would give 1, which means a fault.
"""

from importlib import import_module

from probe_proto import command_line


def probe() -> int:
    return command_line.run("probe", lambda: import_module(f"{__package__}.probe").main())


def server() -> int:
    return command_line.run("probe-server", lambda: import_module(f"{__package__}.serve").main())
