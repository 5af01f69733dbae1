"""Compiles LLVM IR to machine code and links it into this process, through both caches."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tensorkit.kernels.cache import COMPILING, from_disk, from_memory, package_digest, show_source
from tensorkit.kernels.cpu.targets import running_target
from tensorkit.kernels.kernel import Launch
from tensorkit.kernels.target import Target

__all__ = ["MachineCode", "compile_object", "link", "machine_code"]

# JITLink keeps code and its constants together, so that short addresses reach. LLVM's older linker,
# which Windows needs, may put them gigabytes apart.
_LINKS_CLOSELY = os.name != "nt"
# An engine keeps 9 KB of each library that it has linked, even once that is unloaded. So engines,
# which take 125 KB, are replaced, and each goes with the last of its libraries.
_LIBRARIES_PER_ENGINE = 32
_library_numbers = itertools.count()


@dataclass(frozen=True)
class MachineCode:
    """The entry of a kernel. The code is unloaded when this is dropped."""

    address: int
    library: object


def machine_code(launch: Launch) -> MachineCode:
    def load() -> MachineCode:
        show_source(launch.source)
        library = link(launch.source, launch.fingerprint(), ["run"])
        return MachineCode(library["run"], library)

    return from_memory(launch.key, load)


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


@functools.cache
def _machine(target: Target) -> Any:
    architecture = _llvm().Target.from_triple(target.triple)
    model = "small" if _LINKS_CLOSELY else "large"
    return architecture.create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel=model
    )


@functools.lru_cache(maxsize=1)
def _engine(generation: int) -> Any:
    return _llvm().create_lljit_compiler(use_jit_link=_LINKS_CLOSELY, suppress_errors=True)


def compile_object(source: str, target: Target, *, as_assembly: bool = False) -> Any:
    """The object file for `source`, or its assembly text."""
    llvm, machine = _llvm(), _machine(target)
    with (
        COMPILING,
        llvm.create_context() as context,
        llvm.parse_assembly(source, context) as module,
    ):
        module.data_layout = str(machine.target_data)
        module.verify()
        builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
        # Kernels come unrolled and in vectors. A full pipeline costs much time and gains little.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, builder)
        # llvmlite's own `close` does nothing here, and would leak 70 KB for each kernel.
        llvm.NewPassManager._dispose(passes)
        passes.detach()
        return machine.emit_assembly(module) if as_assembly else machine.emit_object(module)


def link(render: Callable[[], str], fingerprint: str | None, exports: Sequence[str]) -> Any:
    """A library that maps each of `exports` to its address, for as long as it is referenced.

    A `fingerprint` decides the source, given the package's own. It spares rendering that again.
    """
    llvm, target, source = _llvm(), running_target(), functools.cache(render)

    def produce() -> bytes:
        imports = re.findall(r"^declare \S+ @(Py\w+)", source(), re.MULTILINE)
        return b"%s\n%s" % (" ".join(imports).encode(), compile_object(source(), target))

    identity = (
        f"{package_digest()}\n{fingerprint}" if fingerprint and package_digest() else source()
    )
    entry = from_disk(f"{target}\n{llvm.llvm_version_info}\nimports, code\n{identity}", produce)
    imports, _, code = entry.partition(b"\n")
    library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name in imports.decode().split():
        library.import_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)
    for name in exports:
        library.export_symbol(name)
    number = next(_library_numbers)
    return library.link(_engine(number // _LIBRARIES_PER_ENGINE), f"library{number}")
