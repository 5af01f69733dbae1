"""Compiled code, kept in memory, and on disk between processes.

An entry on disk is a file named by the digest of all that the code depends on. It holds a SHA-256
of that name and the code, then the code. A cache that cannot be read or written only costs time.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

__all__ = [
    "COMPILING",
    "MAX_ENTRIES",
    "DiskEntry",
    "cache_entries",
    "cache_folder",
    "compilation_count",
    "from_memory",
    "is_in_memory",
    "package_digest",
    "show_source",
]

MAX_KERNELS = 1024
# Entries take about 4 KB each.
MAX_ENTRIES = 8192
_SUFFIX = ".code"
_CHECK_BYTES = hashlib.sha256().digest_size

COMPILING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=COMPILING.acquire,
        after_in_parent=COMPILING.release,
        after_in_child=COMPILING.release,
    )

_kernels: OrderedDict[Hashable, Any] = OrderedDict()
_compilations = 0


def compilation_count() -> int:
    """How many kernels this process has compiled or read from the disk cache."""
    return _compilations


def from_memory[Code](key: Hashable, load: Callable[[], Code]) -> Code:
    """The loaded kernel of this key, if it is among the last `MAX_KERNELS`; or else `load()`."""
    global _compilations
    with COMPILING:
        if key not in _kernels:
            _kernels[key] = load()
            _compilations += 1
        _kernels.move_to_end(key)
        code: Code = _kernels[key]
        if len(_kernels) > MAX_KERNELS:
            _kernels.popitem(last=False)
        return code


@functools.cache
def package_digest() -> str | None:
    """Of the package's source, if it is installed with that."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    parts = b"".join(hashlib.sha256(path.read_bytes()).digest() for path in paths)
    return hashlib.sha256(parts).hexdigest() if paths else None


def show_source(render: Callable[[], str]) -> None:
    if os.environ.get("TENSORKIT_DEBUG", "0") not in ("", "0"):
        print(render(), file=sys.stderr)


def cache_folder() -> Path | None:
    """`TENSORKIT_CACHE_DIR`, or the platform's cache folder. `None` if the former is empty."""
    chosen = os.environ.get("TENSORKIT_CACHE_DIR")
    if chosen is not None:
        return Path(os.path.expanduser(chosen)) if chosen else None
    default = {"darwin": "~/Library/Caches", "win32": "~/AppData/Local"}.get(
        sys.platform, "~/.cache"
    )
    base = Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or default))
    return base / "tensorkit" if base.is_absolute() else None


def is_in_memory(key: Hashable) -> bool:
    return key in _kernels


class DiskEntry:
    """The place of the code that `description` decides. `code` is what it held, or `None`."""

    def __init__(self, description: str) -> None:
        folder, name = cache_folder(), hashlib.sha256(description.encode()).hexdigest() + _SUFFIX
        self._path = folder / name if folder else None
        self.code = _read(self._path) if self._path else None

    def store(self, code: bytes) -> bytes:
        if self._path:
            with contextlib.suppress(OSError):
                _write(self._path, code)
        return code


def _check(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            # An entry is machine code, so one that another user put there must not run.
            if hasattr(os, "geteuid") and os.fstat(file.fileno()).st_uid not in (0, os.geteuid()):
                return None
            check, code = file.read(_CHECK_BYTES), file.read()
    except OSError:
        return None
    return code if check == _check(path, code) else None


def _write(path: Path, code: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}{_SUFFIX}")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o644)) as file:
            file.write(_check(path, code) + code)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    # Listing the folder takes milliseconds, so one write in sixteen does it.
    if path.name.startswith("0"):
        _drop_oldest(path.parent)


def cache_entries(folder: Path) -> list[Path]:
    return list(folder.glob("[0-9a-f]" * 64 + f"*{_SUFFIX}"))


def _drop_oldest(folder: Path) -> None:
    entries = cache_entries(folder)
    if len(entries) > MAX_ENTRIES:
        entries.sort(key=lambda entry: entry.stat().st_mtime)
        for entry in entries[: len(entries) - MAX_ENTRIES * 3 // 4]:
            entry.unlink(missing_ok=True)
