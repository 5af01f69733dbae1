"""`Context`: one GPU with its streams and memory, and the order in which work reaches it.

All work goes on the compute stream, so memory can return to the pool while work on it is queued.
Work on memory that another library can reach is also placed in the order of that library's stream,
as if the library had queued it.
"""

from __future__ import annotations

import math
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tensorkit.core.cuda.installation import load_cupy
from tensorkit.core.cuda.memory import RELEASED, DeviceArray, Memory, device_array
from tensorkit.core.dtypes import ITEMSIZE, numpy_dtype

if TYPE_CHECKING:
    from tensorkit.core.cuda.cublas import Cublas

__all__ = ["Context", "Step", "recording", "refuse_capture"]

# What queues some work on the compute stream, and the arrays that the work touches.
type Step = tuple[Callable[[], object], Sequence[DeviceArray]]

_MAX_STREAMS = 64


class _Recording(threading.local):
    """Inside `Backend.capture`, `steps` takes this thread's work instead of the GPU."""

    steps: list[Step] | None = None

    @contextmanager
    def into(self, steps: list[Step] | None) -> Iterator[None]:
        """With `None`, work runs at once even inside a capture."""
        outer, self.steps = self.steps, steps
        try:
            yield
        finally:
            self.steps = outer


recording = _Recording()


def refuse_capture(operation: str, reason: str) -> None:
    if recording.steps is not None:
        raise RuntimeError(
            f"{operation}: {reason}, so it cannot be captured; call it outside Backend.capture()"
        )


class Context:
    """The GPU that was current when it was made. `with context:` gives a thread sole use of it."""

    def __init__(self) -> None:
        self.cupy = load_cupy()
        cuda = self.cupy.cuda
        self.runtime = cuda.runtime
        self.ordinal: int = self.runtime.getDevice()
        self.capability = int(cuda.Device(self.ordinal).compute_capability)
        self.compute_stream = cuda.Stream(non_blocking=True)
        self.copy_stream = cuda.Stream(non_blocking=True)
        self._event = cuda.Event(disable_timing=True)
        # CuPy's own pool assumes that all work is on CuPy's streams.
        self._pool = cuda.MemoryPool()
        # The streams that memory was last shared on. Holding them keeps their handles valid.
        self._held: dict[int, object] = {}
        self._capacity: int = self.runtime.memGetInfo()[1]
        self._lock = threading.RLock()
        self._devices_to_restore: list[int] = []
        self._process = os.getpid()
        self._cublas: Cublas | None = None

    def __enter__(self) -> None:
        if self._process != os.getpid():
            raise RuntimeError(
                "CUDA cannot be used in a process that was forked after CUDA had started; "
                "start workers with the 'spawn' method"
            )
        self._lock.acquire()
        try:
            previous = self.runtime.getDevice()
            # This also gives a new thread the driver's context.
            self.runtime.setDevice(self.ordinal)
            self._devices_to_restore.append(previous)
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            if (previous := self._devices_to_restore.pop()) != self.ordinal:
                self.runtime.setDevice(previous)
        finally:
            self._lock.release()

    @property
    def cublas(self) -> Cublas:
        if self._cublas is None:
            from tensorkit.core.cuda.cublas import Cublas

            with self:
                self._cublas = self._cublas or Cublas(self)
        return self._cublas

    def require_device(self, ordinal: int, operation: str) -> None:
        if ordinal != self.ordinal:
            raise ValueError(
                f"{operation}: cannot use cuda:{ordinal}, since a process uses one GPU and this "
                f"one has cuda:{self.ordinal}; choose it with CUDA_VISIBLE_DEVICES"
            )

    def allocate(self, shape: Sequence[int], dtype: str) -> DeviceArray:
        """A C-ordered array on a multiple of 256 bytes, whose contents are arbitrary."""
        nbytes = math.prod(shape) * ITEMSIZE[dtype]
        # The pool keeps apart the blocks that it hands out under different current streams.
        with self, self.compute_stream:
            try:
                if nbytes > self._capacity:
                    raise MemoryError
                block = self._pool.malloc(max(nbytes, 1))
            except MemoryError:
                free, total = self.runtime.memGetInfo()
                raise MemoryError(
                    f"cannot allocate {nbytes} bytes for {tuple(shape)} of {dtype} on the GPU, "
                    f"which has {free} of {total} bytes free"
                ) from None
        return device_array(Memory(block, is_pooled=True), block.ptr, shape, numpy_dtype(dtype))

    def release_memory(self) -> None:
        """Gives the pool's idle memory back to the driver."""
        with self:
            self._pool.free_all_blocks()

    def submit(self, work: Callable[[], object], arrays: Sequence[DeviceArray]) -> None:
        """Queues `work`, or records it if a capture is open."""
        if (steps := recording.steps) is None:
            self.run(work, arrays)
        else:
            steps.append((work, arrays))

    def run(self, work: Callable[[], object], arrays: Sequence[DeviceArray]) -> None:
        """Calls `work`, which queues on the compute stream, between others' uses of `arrays`."""
        shared = [array.memory for array in arrays if array.memory.streams]
        with self:
            if not (shared or RELEASED):
                work()
                return
            streams = {each for memory in shared for each in memory.streams if each in self._held}
            streams.update(self.current_streams() if shared else ())
            earlier = set(streams)
            while RELEASED:
                if (released := RELEASED.pop()) is None:
                    self.runtime.deviceSynchronize()
                else:
                    earlier |= self._held.keys() & released
            for handle in earlier:
                self.order(handle, [self.compute_stream.ptr])
            try:
                work()
            finally:
                self.order(self.compute_stream.ptr, streams)
        if any(memory.is_opaque for memory in shared):
            self.wait()

    def order(self, first: int, later: Iterable[int]) -> None:
        """Makes the streams `later` wait for what `first` holds now. The caller is in `with`."""
        if waiting := [handle for handle in later if handle != first]:
            self.runtime.eventRecord(self._event.ptr, first)
            for handle in waiting:
                self.runtime.streamWaitEvent(handle, self._event.ptr)

    def wait(self) -> None:
        """Returns when the work queued so far has finished. Other threads may go on queueing."""
        with self:
            event = self.compute_stream.record(self.cupy.cuda.Event(disable_timing=True))
        event.synchronize()

    def current_streams(self) -> dict[int, object]:
        """The streams on which CuPy and PyTorch would queue work from this thread.

        Each handle comes with what keeps it valid, or with `None` if nothing can.
        """
        stream = self.cupy.cuda.get_current_stream(self.ordinal)
        is_wrapped = isinstance(stream, self.cupy.cuda.ExternalStream)
        streams: dict[int, object] = {stream.ptr: None if is_wrapped else stream}
        torch = sys.modules.get("torch")
        if torch is not None and torch.cuda.is_initialized():
            stream = torch.cuda.current_stream(self.ordinal)
            # PyTorch's own streams last for ever. One that it only wraps has its handle as its id.
            is_wrapped = stream.stream_id == stream.cuda_stream != 0
            streams.setdefault(stream.cuda_stream, None if is_wrapped else stream)
        return streams

    def share(self, memory: Memory) -> None:
        """Notes that another library has `memory` from now on."""
        found = self.current_streams()
        memory.is_opaque |= memory.is_pooled and None in found.values()
        current = {handle: each for handle, each in found.items() if each is not None}
        current = current or {0: self.cupy.cuda.Stream.null}
        with self:
            for handle, stream in current.items():
                self._held[handle] = self._held.pop(handle, stream)
            while len(self._held) > _MAX_STREAMS:
                self.order(oldest := next(iter(self._held)), [self.compute_stream.ptr])
                del self._held[oldest]
            memory.streams = self._held.keys() & {*memory.streams, *current}
