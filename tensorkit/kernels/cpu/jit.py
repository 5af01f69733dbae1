"""Compiles LLVM IR to machine code and links it into this process, through both caches."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import re
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tensorkit.core.backend import Backend
from tensorkit.kernels.cache import (
    COMPILING,
    DiskEntry,
    from_memory,
    is_in_memory,
    package_digest,
    show_source,
)
from tensorkit.kernels.cpu.codegen import LINKS_CLOSELY, compile_object, load_llvm
from tensorkit.kernels.cpu.targets import running_target
from tensorkit.kernels.kernel import Launch

__all__ = ["MachineCode", "link", "machine_codes"]

# An engine keeps 9 KB of each library that it has linked, even once that is unloaded. So engines,
# which take 125 KB, are replaced, and each goes with the last of its libraries.
_LIBRARIES_PER_ENGINE = 32
_MOST_COMPILERS = 8
_library_numbers = itertools.count()


@dataclass(frozen=True)
class MachineCode:
    """The entry of a kernel. The code is unloaded when this is dropped."""

    address: int
    library: object


class _Module:
    """The object code of what `render` gives, which is on disk or else has yet to be compiled.

    A `fingerprint` decides the source, given the package's own. It spares rendering that again.
    """

    def __init__(self, render: Callable[[], str], fingerprint: str | None) -> None:
        self._source = functools.cache(render)
        digest = fingerprint and package_digest()
        identity = f"{digest}\n{fingerprint}" if digest else self._source()
        version = load_llvm().llvm_version_info
        self._entry = DiskEntry(f"{running_target()}\n{version}\nimports, code\n{identity}")
        self.is_missing = not self._entry.code
        self._compiled: bytes | None = None

    def _compile(self) -> bytes:
        imports = " ".join(re.findall(r"^declare \S+ @(Py\w+)", self._source(), re.MULTILINE))
        return b"%s\n%s" % (imports.encode(), compile_object(self._source(), running_target()))

    def compile_aside(self, slots: threading.Semaphore, threads: contextlib.ExitStack) -> None:
        """On a thread that `threads` joins. If that fails, `link` compiles again and raises.

        An executor would not do: a fork takes its lock, and then waits for `COMPILING`.
        """

        def work() -> None:
            with contextlib.suppress(Exception):
                self._compiled = self._compile()
            slots.release()

        # Rendering stays on this thread, since it may run a user's code.
        self._source()
        slots.acquire()
        try:
            (thread := threading.Thread(target=work, name="tensorkit compiler")).start()
        except RuntimeError:
            slots.release()
        else:
            threads.callback(thread.join)

    def link(self, exports: Sequence[str]) -> Any:
        entry = self._entry.code or self._entry.store(self._compiled or self._compile())
        imports, _, code = entry.partition(b"\n")
        library = load_llvm().JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in imports.decode().split():
            library.import_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)
        for name in exports:
            library.export_symbol(name)
        number = next(_library_numbers)
        return library.link(_engine(number // _LIBRARIES_PER_ENGINE), f"library{number}")


@functools.lru_cache(maxsize=1)
def _engine(generation: int) -> Any:
    return load_llvm().create_lljit_compiler(use_jit_link=LINKS_CLOSELY, suppress_errors=True)


def link(render: Callable[[], str], fingerprint: str | None, exports: Sequence[str]) -> Any:
    """A library that maps each of `exports` to its address, for as long as it is referenced."""
    with COMPILING:
        return _Module(render, fingerprint).link(exports)


def machine_codes(launches: Iterable[Launch]) -> dict[Hashable, MachineCode]:
    """The code of each, by its key. What is in neither cache is compiled on the back end's number
    of threads, all of which have ended when this returns."""
    distinct = {each.key: each for each in launches}

    def load(key: Hashable) -> MachineCode:
        show_source(distinct[key].source)
        library = modules[key].link(["run"])
        return MachineCode(library["run"], library)

    with COMPILING:
        # Those in memory are taken first, so that loading the others cannot drop them.
        codes = {x: from_memory(x, functools.partial(load, x)) for x in distinct if is_in_memory(x)}
        modules = {
            key: _Module(launch.source, launch.fingerprint())
            for key, launch in distinct.items()
            if key not in codes
        }
        missing = [each for each in modules.values() if each.is_missing]
        if (count := min(len(missing), Backend().threads_number, _MOST_COMPILERS)) > 1:
            slots = threading.Semaphore(count)
            with contextlib.ExitStack() as threads:
                for each in missing:
                    each.compile_aside(slots, threads)
        return codes | {key: from_memory(key, functools.partial(load, key)) for key in modules}
