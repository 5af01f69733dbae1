"""Compiles CUDA C with NVRTC and loads it onto the GPU, through both caches."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from tensorkit.core.cuda.context import Context
from tensorkit.kernels.cache import DiskEntry, from_memory, show_source
from tensorkit.kernels.cuda.render import render_cuda
from tensorkit.kernels.kernel import Launch
from tensorkit.kernels.target import CUDA

__all__ = ["NVRTC_OPTIONS", "DeviceCode", "device_code", "run_nvrtc"]

# NVRTC would fuse a user's product and sum into one rounding. It keeps subnormals, which CuPy's own
# way of calling it does not.
NVRTC_OPTIONS = ("--fmad=false", "--std=c++17")

# Modules that nothing will launch again, but that queued work may still need.
_retired: list[Any] = []


class DeviceCode:
    """A kernel on the GPU: its `parameters`, and an entry and a CuPy function for each phase."""

    def __init__(self, context: Context, launch: Launch) -> None:
        code = launch.code(CUDA)
        rendered = render_cuda(code)
        self.parameters, self.entries = code.parameters, rendered.entries
        show_source(lambda: rendered.source)
        image = _image(context, rendered.source)
        with context:
            if count := len(_retired):
                context.wait()
                del _retired[:count]
            module = context.cupy.cuda.Module()
            module.load(image)
            self.functions = [module.get_function(each.name) for each in self.entries]
        weakref.finalize(self, _retired.append, module).atexit = False


def device_code(context: Context, launch: Launch) -> DeviceCode:
    return from_memory((CUDA, launch.key), lambda: DeviceCode(context, launch))


def _image(context: Context, source: str) -> bytes:
    nvrtc = context.cupy.cuda.nvrtc
    known = max(each for each in nvrtc.getSupportedArchs() if each <= context.capability)
    # For a GPU that is newer than NVRTC, the driver finishes the work from PTX.
    architecture = f"{'sm' if known == context.capability else 'compute'}_{known}"
    options = (f"-arch={architecture}", *NVRTC_OPTIONS)
    entry = DiskEntry(f"{options}\n{nvrtc.getVersion()}\n{source}")
    return entry.code or entry.store(run_nvrtc(nvrtc, source, options)[0])


def run_nvrtc(nvrtc: Any, source: str, options: Sequence[str]) -> tuple[bytes, str]:
    """The image for the architecture that the first option names, and the compiler's log."""
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, list(options))
        read = nvrtc.getCUBIN if options[0].startswith("-arch=sm") else nvrtc.getPTX
        # CuPy drops the last byte of either.
        return read(program) + b"\0", nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        name, log = source.partition("\n")[0].removeprefix("// "), nvrtc.getProgramLog(program)
        raise RuntimeError(f"{name}: NVRTC cannot compile this kernel ({error})\n{log}") from None
    finally:
        nvrtc.destroyProgram(program)
