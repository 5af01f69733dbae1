"""A stand-in for an NVIDIA driver, under the real CuPy and the real NVRTC.

`machine`   memory that the host cannot read, and streams that run as late as they may
`runtime`   the functions of CuPy's two lowest modules, on that machine
`kernels`   checks each kernel with NVRTC, and runs its source on the host through `shim.cpp`
`cublas`    cuBLAS's column-major products, behind the prototypes of its header

It does not model timing, races between blocks, or the rounding inside cuBLAS.
"""

import importlib.util
import shutil
import sys


def missing():
    """Why the stand-in cannot run here, or `None`."""
    if sys.platform != "linux" or not shutil.which("g++"):
        return "the CUDA stand-in needs Linux and g++"
    if not importlib.util.find_spec("cupy"):
        return "the CUDA stand-in needs the extra 'cuda13' or 'cuda'"
    return None


def install(*, sanitize=False):
    """Call it before CuPy is imported. To `sanitize`, the process needs libasan preloaded."""
    from tests.standin import cublas, kernels, runtime

    assert "cupy" not in sys.modules
    runtime.install()
    kernels.install(sanitize=sanitize)
    cublas.install()
