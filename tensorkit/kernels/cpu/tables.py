"""The native functions that go through the table of a `Program`, and through its loops."""

from __future__ import annotations

from enum import IntEnum

from tensorkit.functional.expression import Expr, select
from tensorkit.kernels.cpu.frame import Frame
from tensorkit.kernels.cpu.host import HostBuilder
from tensorkit.kernels.loop import MAX_WINDOWS

__all__ = ["FUNCTIONS"]


class _Loop(IntEnum):
    """The words of a loop's launch. Its windows follow, and then the tables of its bodies."""

    BLOCKS, STEPS, NANOSECONDS, WINDOWS = range(4)
    LAST_BODY = 4  # In words, from the first.


class _Window(IntEnum):
    """At step t of block b it is at base + distance + b * block + (t & mask) * step."""

    BASE, DISTANCE, BLOCK, STEP, MASK = range(5)


def run_table(h: HostBuilder, frame: Expr, table: Expr) -> None:
    """Gives 0, or 1 plus the index of the launch after which the frame had stopped."""
    launch = h.variable(table + 8)
    for index in h.range(h.words(table)[0]):
        header = h.words(launch.value)
        h.call(header[0], frame, launch.value + 16)
        h.return_if(h.words(frame)[Frame.STOP], index + 1)
        launch.value += 16 + 8 * header[1]


def run_alone(
    h: HostBuilder, frame: Expr, arguments: Expr, function: Expr, tasks: Expr, nanoseconds: Expr
) -> None:
    """Takes the place of `spread` in the body of a loop, whose blocks have the threads."""
    with h.when((tasks > 0) & (h.words(frame)[Frame.STOP] == 0)):
        h.call(function, frame, arguments, 0, tasks)


def run_blocks(h: HostBuilder, outer: Expr, arguments: Expr, first: Expr, last: Expr) -> None:
    loop, around = h.words(arguments), h.words(outer)
    words = h.words(frame := h.stack(Frame.BASES + 1 + MAX_WINDOWS))
    words[Frame.STOP], words[Frame.SPREAD] = 0, h.address_of("run_alone")
    for word in (Frame.ROOT, Frame.SHOULD_STOP):
        words[word] = around[word]
    count = loop[_Loop.WINDOWS]
    bodies = arguments + 8 * (len(_Loop) + len(_Window) * count)
    for block in h.range(first, last):
        table = bodies + 8 * select(block + 1 < loop[_Loop.BLOCKS], 0, loop[_Loop.LAST_BODY])
        for step in h.range(loop[_Loop.STEPS]):
            for number in h.range(count):
                window = loop.at(len(_Loop) + len(_Window) * number)
                start = around[Frame.BASES + window[_Window.BASE]] + window[_Window.DISTANCE]
                moved = (step & window[_Window.MASK]) * window[_Window.STEP]
                words[Frame.BASES + number] = start + block * window[_Window.BLOCK] + moved
            with h.when(h.call("run_table", frame, table)):
                h.publish(outer + 8 * Frame.STOP, 1)
                h.return_if(True)
            with h.when(step & 7 == 7):
                h.return_if(h.call("should_stop", frame))


def run_loop(h: HostBuilder, frame: Expr, arguments: Expr) -> None:
    """The entry of every `Loop`."""
    loop, spread = h.words(arguments), h.words(frame)[Frame.SPREAD]
    work = h.address_of("run_blocks"), loop[_Loop.BLOCKS], loop[_Loop.NANOSECONDS]
    h.call(spread, frame, arguments, *work)


FUNCTIONS = (run_table, run_alone, run_blocks, run_loop)
