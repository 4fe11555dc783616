"""Prints the public interface of the installed npu-probe, one fact a line.

A later release may add lines. The MindSpore adapter's lines need MindSpore.
"""

import argparse
import contextlib
import importlib
import inspect
import sys
from importlib import metadata, resources
from unittest import mock

from google.protobuf.descriptor_pb2 import FileDescriptorSet

PACKAGES = ["probe_agent", "probe_agent.pytorch", "probe_agent.mindspore", "probe_server.compare"]
COMMANDS = ["probe", "probe-server", "probe-agent", "probe-agent doctor", "probe-agent adjust"]


def parameters(name, function):
    """Each parameter with its position, if it can be given by one, and whether it is needed."""
    yield name
    with contextlib.suppress(ValueError):  # An exception's constructor has no signature.
        for at, parameter in enumerate(inspect.signature(function).parameters.values()):
            keyword = parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            yield f"{name} takes {parameter.name}{default}{'' if keyword else f' at {at}'}"


def python_names(package):
    module = importlib.import_module(package)
    for name in module.__all__:
        value = getattr(module, name)
        yield from parameters(f"{package}.{name}", value)
        if not inspect.isclass(value) or issubclass(value, Exception):
            continue
        for member, attribute in inspect.getmembers(value):
            if not member.startswith("_") or member in ("__enter__", "__exit__"):
                path = f"{package}.{name}.{member}"
                yield from parameters(path, attribute) if callable(attribute) else [path]


def parser_of(command):
    """Run the command as far as the parsing of its flags."""
    program = command.split()[0]
    (entry,) = metadata.entry_points(group="console_scripts", name=program)
    stop = mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    )
    arguments = mock.patch.object(sys, "argv", command.split())
    with stop as parse, arguments, contextlib.suppress(SystemExit):
        entry.load()()
    return parse.call_args.args[0]


def flags(command, parser):
    yield f"$ {command}"
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for name, subparser in action.choices.items():
                yield from flags(f"{command} {name}", subparser)
            continue
        for flag in action.option_strings:
            yield f"$ {command} {flag}{'' if action.nargs == 0 else ' VALUE'}"
            yield from (f"$ {command} {flag} {choice}" for choice in action.choices or ())


def protocol():
    descriptor = resources.files("probe_proto").joinpath("probe.desc").read_bytes()
    (file,) = FileDescriptorSet.FromString(descriptor).file
    for service in file.service:
        for rpc in service.method:
            yield f"rpc {file.package}.{service.name}.{rpc.name} {rpc.input_type} {rpc.output_type}"
    for message in file.message_type:
        for field in message.field:
            kind = (
                f"{field.Label.Name(field.label)} {field.type_name or field.Type.Name(field.type)}"
            )
            yield f"field {message.name}.{field.name} = {field.number} {kind}"


def facts(packages=PACKAGES):
    for package in packages:
        yield from python_names(package)
    for command in COMMANDS:
        yield from flags(command, parser_of(command))
    yield from protocol()


if __name__ == "__main__":
    print("\n".join(facts()))
