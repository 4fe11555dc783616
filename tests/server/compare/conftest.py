import argparse

import pytest

from probe_proto import command_line


@pytest.fixture
def command(capsys):
    """Return a function that runs a command's module, and gives its status and all it printed."""

    def run(module, *arguments):
        parser = argparse.ArgumentParser()
        module.add_arguments(parser)
        flags = parser.parse_args(list(map(str, arguments)))
        status = command_line.run("probe", lambda: module.run(flags))
        return status, "".join(capsys.readouterr())

    return run
