"""Has LLVM turn IR into an object file. Several threads can do so at once."""

from __future__ import annotations

import ctypes
import functools
import os
from collections import defaultdict
from typing import Any

from tensorkit.kernels.target import Target

__all__ = ["LINKS_CLOSELY", "compile_object", "load_llvm"]

# JITLink keeps code and its constants together, so that short addresses reach. LLVM's older linker,
# which Windows needs, may put them gigabytes apart.
LINKS_CLOSELY = os.name != "nt"

# A machine serves one thread at a time, and its first use takes some milliseconds.
_idle_machines: defaultdict[Target, list[Any]] = defaultdict(list)


@functools.cache
def load_llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


def _borrow_machine(target: Target) -> Any:
    try:
        return _idle_machines[target].pop()
    except IndexError:
        return (
            load_llvm()
            .Target.from_triple(target.triple)
            .create_target_machine(
                cpu=target.cpu,
                features=target.features,
                opt=2,
                reloc="pic",
                codemodel="small" if LINKS_CLOSELY else "large",
            )
        )


def _emit_object(machine: Any, module: Any) -> bytes:
    """As `machine.emit_object`, which is most of the work, but outside llvmlite's one lock. LLVM
    itself needs none for a module that has its own context and machine."""
    ffi = load_llvm().ffi
    with ffi.OutputString() as error:
        buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)
        if not buffer:
            raise RuntimeError(str(error))
    try:
        start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def compile_object(source: str, target: Target, *, as_assembly: bool = False) -> Any:
    """The object file for `source`, or its assembly text."""
    llvm, machine = load_llvm(), _borrow_machine(target)
    with (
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
        code = machine.emit_assembly(module) if as_assembly else _emit_object(machine, module)
    _idle_machines[target].append(machine)
    return code
