"""`Graph`: a series of calls on the GPU that is replayed by one launch."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from tensorkit.core.cuda.context import Context, Step, recording
from tensorkit.core.cuda.memory import DeviceArray

__all__ = ["Graph", "capture", "instantiate"]


class Graph:
    """What `Backend.capture` gives. It keeps alive every tensor and kernel that it uses."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._steps: list[Step] = []
        self._arrays: list[DeviceArray] = []
        self._launch: Callable[[], object] | None = None

    def replay(self) -> None:
        """Queues the captured calls, on the tensors' present contents."""
        if self._launch is None:
            raise RuntimeError("Graph.replay: its capture has not ended, or ended with an error")
        if (outer := recording.steps) is None:
            self._context.run(self._launch, self._arrays)
        else:
            outer += self._steps

    def _instantiate(self) -> None:
        self._launch = instantiate(self._context, [work for work, _ in self._steps])
        by_memory = {each.memory: each for _, arrays in self._steps for each in arrays}
        self._arrays = list(by_memory.values())


def instantiate(context: Context, works: Iterable[Callable[[], object]]) -> Callable[[], object]:
    """What launches a graph of all that `works` queue. It keeps nothing alive that they use."""
    stream = context.compute_stream
    with context, _no_collection():
        stream.begin_capture()
        try:
            for work in works:
                work()
        finally:
            graph = stream.end_capture()
    return lambda: graph.launch(stream)


@contextmanager
def _no_collection() -> Iterator[None]:
    """A finalizer that frees GPU memory waits for the device, which would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def capture(context: Context) -> Iterator[Graph]:
    """The block only records, and the stream is captured at its end.

    So the calls in it may compile and allocate, and other threads are neither held up nor captured.
    """
    graph = Graph(context)
    with recording.into(graph._steps):
        yield graph
    graph._instantiate()
