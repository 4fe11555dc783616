"""The files of a tensor dump. They are loaded as weights only, and from inside its folder only."""

from __future__ import annotations

import io
import tarfile
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from probe_server.dumps.elements import BadEntry, TensorRecord

if TYPE_CHECKING:
    import torch


def tensor_path(folder: Path, name: str) -> Path:
    """Raises BadEntry unless `name` is a file under the dump, with all links followed."""
    try:
        path = (folder / name).resolve()
        if not path.is_relative_to(folder.parent.resolve()):
            raise BadEntry(f"the tensor file {name} lies outside the dump's folder")
        if not path.is_file():
            raise BadEntry(f"the tensor file {name} is not in {folder}")
    except BadEntry:
        raise
    except (OSError, ValueError, RuntimeError):
        raise BadEntry(f"{name[:200]!r} is not the name of a file") from None
    return path


def load_tensor(folder: Path, record: TensorRecord) -> torch.Tensor:
    """Return the dense CPU tensor that `record` names, from `.pt` or `.npy`. Raises BadEntry."""
    import torch

    if record.file is None:
        raise BadEntry("the dump holds only the statistics of a tensor")
    path = tensor_path(folder, record.file)
    tensor: object
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if path.suffix == ".npy":
                import numpy

                tensor = torch.from_numpy(numpy.load(path, allow_pickle=False))
            else:
                tensor = _load_weights(path)
    except Exception as error:  # A damaged archive can fail in any way.
        raise BadEntry(
            f"the tensor file {record.file} is damaged, holds more than a tensor, or needs a newer "
            f"torch ({type(error).__name__})"
        ) from None
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_meta:
        raise BadEntry(f"the tensor file {record.file} holds no dense tensor")
    if tensor.is_nested or tuple(tensor.shape) != record.shape:
        raise BadEntry(f"the tensor file {record.file} has not the shape {list(record.shape)}")
    return tensor.detach()


def _load_weights(path: Path) -> object:
    """Old releases of torch run the code in two kinds of file in spite of `weights_only`.

    Those are its first format, a tar archive (CVE-2025-32434), and TorchScript. Each is told here
    by the test that torch itself applies, on the very bytes that it then gets.
    """
    import torch

    content = path.read_bytes()
    if tarfile.is_tarfile(io.BytesIO(content)):
        raise ValueError("a tar archive")
    if content.startswith(b"PK"):
        archive = torch._C.PyTorchFileReader(io.BytesIO(content))
        if "constants.pkl" in archive.get_all_records():
            raise ValueError("a TorchScript archive")
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
