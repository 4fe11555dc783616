"""The part of torch_npu's extension module that has no public equivalent."""

from torch_npu import chip


def _npu_getOption(name):
    value = chip.options.get(name)
    return None if value is None else value.encode()


def _npu_get_soc_version():
    return chip.soc_version
