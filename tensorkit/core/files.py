"""Writing a file so that it is never seen, or left, half written."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

__all__ = ["write_whole"]


def write_whole(operation: str, path: str | os.PathLike[str], data: bytes) -> None:
    """The file is whole and on the disk before it takes the place of any that was there."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"{operation}: {os.fspath(path)!r} exists and is not a file")
    partial = target.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
