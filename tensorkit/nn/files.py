"""The container of a model file: safetensors, with a version, a description and a checksum."""

from __future__ import annotations

import hashlib
import json
import os

import numpy as np

from tensorkit.core.arrays import Array
from tensorkit.core.files import write_whole

__all__ = ["FORMAT_VERSION", "read_file", "write_file"]

FORMAT_VERSION = 1


def _checksum(description: str, tensors: dict[str, Array]) -> str:
    layouts = [(name, x.dtype.name, x.shape) for name, x in sorted(tensors.items())]
    digest = hashlib.sha256(json.dumps([description, layouts]).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def write_file(path: str | os.PathLike[str], description: str, tensors: dict[str, Array]) -> None:
    import safetensors.numpy

    # safetensors would write a transposed array in the order of its memory.
    tensors = {name: np.asarray(x, order="C") for name, x in tensors.items()}
    metadata = {
        "format": "tensorkit",
        "version": str(FORMAT_VERSION),
        "description": description,
        "sha256": _checksum(description, tensors),
    }
    write_whole("save", path, safetensors.numpy.save(tensors, metadata))


def read_file(path: str | os.PathLike[str]) -> tuple[str, dict[str, Array]]:
    import safetensors

    name = os.fspath(path)
    # For Python's own errors about a missing or unreadable file.
    open(name, "rb").close()
    try:
        with safetensors.safe_open(name, "numpy") as file:
            metadata = file.metadata() or {}
            is_current = (metadata.get("format"), metadata.get("version")) == (
                "tensorkit",
                str(FORMAT_VERSION),
            )
            tensors = {key: file.get_tensor(key) for key in file.keys() if is_current}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(
            f"load: {name!r} is damaged, or is not a safetensors file: {error!s:.300}"
        ) from None
    if metadata.get("format") != "tensorkit":
        raise ValueError(f"load: {name!r} is a safetensors file, but tensorkit did not write it")
    if not is_current:
        raise ValueError(
            f"load: {name!r} has format version {metadata.get('version')!r:.20}, but this "
            f"tensorkit reads version {FORMAT_VERSION}; it is damaged, or needs a newer tensorkit"
        )
    description = metadata.get("description", "")
    if metadata.get("sha256") != _checksum(description, tensors):
        raise ValueError(f"load: {name!r} is damaged: its contents do not match their checksum")
    return description, tensors
