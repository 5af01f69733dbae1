"""Replaces the functions of CuPy's `runtime` and `driver`, and nothing above them.

CuPy links CUDA's runtime statically. But its compiled modules find these functions through the
capsules of `__pyx_capi__`, each named by its C prototype, so those are replaced too. CuPy's own
streams, events, pools, graphs, arrays and launches then run as they do on a GPU.
"""

import ctypes
import functools
import re
import sys

from tests.standin import kernels
from tests.standin.machine import DEVICE, MACHINE, Stream

_C_TYPES = {
    "PyObject *": ctypes.py_object,
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "intptr_t": ctypes.c_ssize_t,
    "size_t": ctypes.c_size_t,
}
_OUT_OF_MEMORY, _NOT_READY = 2, 600
_TO_DEVICE, _TO_HOST, _ON_DEVICE, _INFERRED = 1, 2, 3, 4
_ATTRIBUTES = {75: 9, 76: 0, 16: 132}  # The compute capability, and the multiprocessors.


def _nothing(*arguments):
    pass


class Runtime:
    """Each method stands for the function of its name. Of two devices, only the first runs."""

    _ensure_context = graphDestroy = staticmethod(_nothing)

    def __init__(self, module):
        self._module = module

    def getDeviceCount(self):
        return 2

    def getDevice(self):
        return MACHINE.device

    def setDevice(self, device):
        MACHINE.thread.device = device

    def getDeviceProperties(self, device):
        return {"name": b"Stand-in"}

    def deviceGetAttribute(self, attribute, device):
        return _ATTRIBUTES[attribute]

    def deviceSynchronize(self):
        MACHINE.synchronize()

    def memGetInfo(self):
        return MACHINE.capacity - sum(MACHINE.memory.sizes.values()), MACHINE.capacity

    def malloc(self, nbytes):
        MACHINE.refuse_capture("memory was allocated")
        MACHINE.require(MACHINE.device == 0, "memory was allocated on another device")
        if nbytes > self.memGetInfo()[0]:
            raise self._module.CUDARuntimeError(_OUT_OF_MEMORY)
        return MACHINE.memory.allocate(nbytes)

    def free(self, address):
        MACHINE.synchronize()
        MACHINE.memory.free(address)

    def hostAlloc(self, nbytes, flags):
        MACHINE.refuse_capture("pinned memory was allocated")
        return MACHINE.pinned.allocate(nbytes)

    def freeHost(self, address):
        MACHINE.synchronize()
        MACHINE.pinned.free(address)

    def pointerGetAttributes(self, address):
        if MACHINE.memory.holds(address, 0):
            return self._module.PointerAttributes(0, address, 0, 2)
        return self._module.PointerAttributes(-2, 0, address, 0)

    def pointerGetMemoryType(self, address):
        return 2 if MACHINE.memory.holds(address, 0) else int(MACHINE.pinned.holds(address, 1))

    def memcpyAsync(self, target, source, nbytes, direction, stream):
        found = {(True, False): _TO_DEVICE, (False, True): _TO_HOST, (True, True): _ON_DEVICE}
        is_right = direction in (_INFERRED, found[target >= DEVICE, source >= DEVICE])
        MACHINE.require(is_right, f"a copy has the wrong direction, {direction}")
        ends = [MACHINE.host_address(x, nbytes) if x >= DEVICE else x for x in (target, source)]
        MACHINE.queue(stream, functools.partial(ctypes.memmove, *ends, nbytes))
        if not all(x >= DEVICE or MACHINE.pinned.holds(x, nbytes) for x in (target, source)):
            MACHINE.calls["pageable copy"] += 1
            self.streamSynchronize(stream)

    def memcpy(self, target, source, nbytes, direction):
        self.memcpyAsync(target, source, nbytes, direction, 0)
        self.streamSynchronize(0)

    def memsetAsync(self, target, byte, nbytes, stream):
        host = MACHINE.host_address(target, nbytes)
        MACHINE.queue(stream, functools.partial(ctypes.memset, host, byte, nbytes))

    def streamCreateWithPriority(self, flags, priority):
        return MACHINE.register(Stream(is_blocking=not flags), MACHINE.streams)

    def streamDestroy(self, stream):
        self.streamSynchronize(stream)
        del MACHINE.streams[stream]

    def streamSynchronize(self, stream):
        MACHINE.refuse_capture("a stream was synchronized")
        MACHINE.streams[stream].mark()()

    def streamWaitEvent(self, stream, event):
        MACHINE.refuse_capture("a stream waited for an event")
        MACHINE.queue(stream, MACHINE.objects[event][0])

    def eventCreateWithFlags(self, flags):
        return MACHINE.register((_nothing, lambda: True))

    def eventDestroy(self, event):
        del MACHINE.objects[event]

    def eventRecord(self, event, handle):
        MACHINE.refuse_capture("an event was recorded")
        MACHINE.queue(handle, _nothing)
        stream = MACHINE.streams[handle]
        MACHINE.objects[event] = stream.mark(), lambda: not stream.pending

    def eventQuery(self, event):
        return 0 if MACHINE.objects[event][1]() else _NOT_READY

    def eventSynchronize(self, event):
        MACHINE.refuse_capture("an event was synchronized")
        MACHINE.objects[event][0]()

    def streamBeginCapture(self, stream):
        MACHINE.refuse_capture("a capture began")
        MACHINE.streams[stream].captured = []

    def streamIsCapturing(self, stream):
        return MACHINE.streams[stream].captured is not None

    def streamEndCapture(self, handle):
        stream = MACHINE.streams[handle]
        nodes, stream.captured = stream.captured, None
        return MACHINE.register(nodes)

    def graphInstantiate(self, graph):
        return graph

    def graphLaunch(self, graph, stream):
        MACHINE.refuse_capture("a graph was launched")
        for node in MACHINE.objects[graph]:
            MACHINE.queue(stream, node)

    def graphExecDestroy(self, graph):
        del MACHINE.objects[graph]


class Driver:
    def moduleLoadData(self, image):
        MACHINE.refuse_capture("a module was loaded")
        return MACHINE.register(kernels.Module(image))

    def moduleGetFunction(self, module, name):
        return MACHINE.register(MACHINE.objects[module].functions[name])

    def moduleUnload(self, module):
        MACHINE.objects.pop(module).is_loaded = False

    def launchKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, arguments, extra):
        MACHINE.require((gy, gz, bz, shared, extra) == (1, 1, 1, 0, 0), "an unexpected launch")
        MACHINE.queue(stream, MACHINE.objects[function].bound(gx, (bx, by), arguments))


def checked(name, function, expected=()):
    """`function`, counted, with any error that is not `expected` kept for `MACHINE.finish`."""

    def call(*arguments):
        with MACHINE.lock:
            MACHINE.calls[name] += 1
            try:
                return function(*arguments)
            except expected:
                raise
            except Exception as error:
                MACHINE.faults.append(error)
                raise

    return call


def _replace(module, name, function, expected):
    capsule = module.__pyx_capi__[name]
    prototype = re.search(r'"(.*)"', repr(capsule))[1]
    result, listed = re.fullmatch(r"(.*?) ?\((.*)\)", prototype).groups()
    # Cython adds a flag, and after it any optional arguments, which no caller here passes.
    declared = [each for each in listed.partition("int __pyx_skip")[0].split(", ") if each]
    types = [_C_TYPES[each] for each in declared if each != "void"]
    call = checked(name, function, expected)

    def from_python(*arguments):
        for argument, kind in zip(arguments, types, strict=True):
            is_right = kind is ctypes.py_object or kind(argument).value == argument
            MACHINE.require(is_right, f"{name}: {argument!r} is not a {kind.__name__}")
        return call(*arguments)

    def from_c(*arguments, is_finalizing=sys.is_finalizing):
        # A callback that raises returns garbage, and in the end even `Exception` is undefined.
        try:
            return 0 if is_finalizing() else call(*arguments)
        except Exception:
            return 0

    setattr(module, name, from_python)
    callback = ctypes.PYFUNCTYPE(_C_TYPES.get(result, ctypes.py_object), *types)(from_c)
    # CuPy's pool must see the exception of a failed malloc, which a ctypes callback cannot raise.
    entry = kernels.raising_malloc(call) if name == "malloc" else callback
    text = ctypes.create_string_buffer(prototype.encode())
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(
        ("PyCapsule_New", ctypes.pythonapi)
    )
    module.__pyx_capi__[name] = new_capsule(entry, text, None)
    # CuPy's finalizers call these while the interpreter shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((callback, call, text)))


def install():
    from cupy_backends.cuda.api import driver, runtime

    for module, functions in ((runtime, Runtime(runtime)), (driver, Driver())):
        for name in (each for each in vars(type(functions)) if not each.startswith("__")):
            _replace(module, name, getattr(functions, name), runtime.CUDARuntimeError)
