"""Gives a function on host tensors its schema, and a place in the dispatcher."""

import functools
import inspect

import torch

from torch_npu import dispatch

_libraries = {name: torch.library.Library(name, "FRAGMENT") for name in ("aten", "npu")}
_kernels = []


def kernel(*schemas, random=False, on_device=False):
    """A function gets the arguments that it names, or all if it takes `**`.

    One that is `on_device` gets the device's tensors, and runs outside the stream.
    """

    def register(function):
        _kernels.extend((schema, function, random, on_device) for schema in schemas)
        return function

    return register


def install():
    for schema, function, random, on_device in _kernels:
        namespace, _, name = schema.partition("(")[0].rpartition("::")
        library = _libraries[namespace or "npu"]
        if not namespace:
            library.define(schema, tags=[torch.Tag.nondeterministic_seeded] * random)
        packet, _, variant = name.partition(".")
        overload = getattr(getattr(getattr(torch.ops, library.ns), packet), variant or "default")
        run = functools.partial(_call, overload, function, inspect.getfullargspec(function))
        if not on_device:
            run = functools.partial(dispatch.launch, overload, run)
        library.impl(name, run, "PrivateUse1")


def bind(overload, args, kwargs):
    """Return every argument by name. The dispatcher leaves out those that have their defaults."""
    return {
        argument.name: args[i]
        if i < len(args)
        else kwargs.get(argument.name, argument.default_value)
        for i, argument in enumerate(overload._schema.arguments)
    }


def _call(overload, function, spec, /, *args, **kwargs):
    arguments = bind(overload, args, kwargs)
    return function(**{k: v for k, v in arguments.items() if spec.varkw or k in spec.args})
