"""`python -m tensorkit` prints what a bug report needs. A part that fails says why."""

from __future__ import annotations

import argparse
import os
import platform
from collections.abc import Callable
from importlib import metadata

import tensorkit
from tensorkit.core.backend import Backend, cuda_context
from tensorkit.kernels.cache import cache_entries, cache_folder
from tensorkit.kernels.cpu.targets import running_target

_PACKAGES = (
    *("numpy", "llvmlite", "ml_dtypes", "safetensors", "tqdm", "scikit-learn", "pandas"),
    *("cupy", "cupy-cuda12x", "cupy-cuda13x", "torch", "jax", "dask", "distributed"),
)
_VARIABLES = "TENSORKIT_", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"
_FEATURES = "sse", "avx", "fma", "f16c", "neon", "sve", "fp"


def _packages() -> str:
    found = ((name, x) for name in _PACKAGES for x in list(metadata.distributions(name=name))[:1])
    return ", ".join(f"{name} {each.version}" for name, each in found)


def _processor() -> str:
    import llvmlite.binding as llvm

    target, version = running_target(), ".".join(map(str, llvm.llvm_version_info))
    return f"{llvm.get_host_cpu_name()}, compiled for {target.name} by LLVM {version}"


def _features() -> str:
    import llvmlite.binding as llvm

    present = (name for name, is_present in llvm.get_host_cpu_features().items() if is_present)
    return " ".join(sorted(name for name in present if name.startswith(_FEATURES)))


def _cuda() -> str:
    context = cuda_context("not available")
    runtime, compiler = context.runtime, context.cupy.cuda.nvrtc.getVersion()
    name, driver = runtime.getDeviceProperties(context.ordinal)["name"], runtime.driverGetVersion()
    return (
        f"{name.decode()} (device {context.ordinal} of {runtime.getDeviceCount()}), compute "
        f"capability {context.capability / 10}, {runtime.memGetInfo()[1] / 2**30:.0f} GiB, driver "
        f"for CUDA {driver // 1000}.{driver % 1000 // 10}, NVRTC {compiler[0]}.{compiler[1]}"
    )


def _cache() -> str:
    if (folder := cache_folder()) is None:
        return "off"
    existing = next(
        each for each in (folder.absolute(), *folder.absolute().parents) if each.exists()
    )
    is_writable = existing.is_dir() and os.access(existing, os.W_OK)
    return f"{folder}, {len(cache_entries(folder))} entries{', not writable' * (not is_writable)}"


def _environment() -> str:
    return " ".join(f"{n}={x}" for n, x in sorted(os.environ.items()) if n.startswith(_VARIABLES))


_PARTS: dict[str, Callable[[], str]] = {
    "tensorkit": lambda: f"{tensorkit.__version__} in {tensorkit.__path__[0]}",
    "Python": lambda: f"{platform.python_version()} on {platform.platform()}",
    "Packages": _packages,
    "CPU": _processor,
    "CPU features": _features,
    "Threads": lambda: f"{Backend().threads_number} of {os.cpu_count()} processors",
    "CUDA": _cuda,
    "Cache": _cache,
    "Environment": _environment,
}


def main() -> None:
    argparse.ArgumentParser("python -m tensorkit", description=__doc__).parse_args()
    for name, describe in _PARTS.items():
        try:
            text = describe()
        except Exception as error:
            text = str(error)
        print(f"{name + ':':14}{text or 'none'}", flush=True)


if __name__ == "__main__":
    main()
