"""The native loop of the thread pool, whose state `core.threads` owns.

A job is cut into chunks of tasks, and each thread is dealt a run of them. It claims its own from
the front, then the others' from the back, so the same thread usually meets the same memory again
and the caller never waits for a worker to wake. Tasks are fixed by the kernel, so results do not
depend on who runs them.

Threads and locks are CPython's own C functions, which exist on every platform.
"""

from __future__ import annotations

from enum import IntEnum

from tensorkit.core.threads import THREAD_BYTES
from tensorkit.functional.basic import at_least, at_most, quotient
from tensorkit.functional.expression import Expr, Scalar, constant, select
from tensorkit.kernels.cpu.frame import Frame
from tensorkit.kernels.cpu.host import HostBuilder

__all__ = ["FUNCTIONS", "Pool", "resume_trial", "suspend_trial"]

# All in nanoseconds.
_SHARE_FROM = 2_000  # A shorter job is done before another core has heard of it.
_WAKE_COST = 25_000  # The work that pays for waking one sleeping worker.
_SHORTEST_CHUNK = 1_000
_LONGEST_CHUNK = 1_000_000
_SPIN = 200_000  # How long an idle worker stays awake.
_STALL = 300_000  # Waiting this much longer than a chunk should take means a descheduled worker.
_LONGEST_ALONE = 1_000_000_000
_POLL_EVERY = 50_000_000

_TRIAL_EVERY = 20_000_000
_LONGEST_TRIED = 1_000_000  # A longer round gains from threads wherever they are.
_WARM_UP = 1_000_000

_TRIAL_ROUNDS, _ROUNDS_BETWEEN_TRIALS = 3, 200
_TRIAL_WORDS = Frame.TRIAL, Frame.SHARED_TICKS, Frame.ALONE_TICKS
_CHUNKS_PER_THREAD = 8
_MAX_CHUNKS = 2**20
_LINE = THREAD_BYTES // 8


class Pool(IntEnum):
    """Words of the pool's state. Those that different threads write are on different lines."""

    THREADS = 0
    TICKS_PER_MILLISECOND = 1

    IS_BUSY = _LINE
    STARTED = _LINE + 1
    ALONE_UNTIL = _LINE + 2
    LAST_JOB = _LINE + 3
    NAP_LOCK = _LINE + 4
    NEXT_TRIAL = _LINE + 5
    BURST_BEGAN = _LINE + 6
    ALONE_FOR = _LINE + 7
    # The table of the program whose trial a call left unfinished, and then that trial's words.
    TRIED = _LINE + 8

    FUNCTION = 2 * _LINE
    FRAME = 2 * _LINE + 1
    ARGUMENTS = 2 * _LINE + 2
    TASKS = 2 * _LINE + 3
    CHUNKS = 2 * _LINE + 4
    PARTICIPANTS = 2 * _LINE + 5

    DONE = 3 * _LINE
    SLOTS = 4 * _LINE


class _Slot(IntEnum):
    """Words of one thread's line. The caller of a job is thread 0."""

    RUN = 0  # The unclaimed chunks: the first in the low half, the end in the high half.
    IS_ASLEEP = 1
    LOCK = 2
    POOL = 3
    NUMBER = 4


def _at(base: Expr, word: int) -> Expr:
    return base + 8 * word


def _slot(pool: Expr, thread: Expr) -> Expr:
    return _at(pool, Pool.SLOTS) + thread * THREAD_BYTES


def _ticks_in(h: HostBuilder, pool: Expr, nanoseconds: int) -> Expr:
    return quotient(h.words(pool)[Pool.TICKS_PER_MILLISECOND] * nanoseconds, 1_000_000)


def _has_chunks(run: Expr) -> Expr:
    return (run & 0xFFFFFFFF) < (run >> 32)


def _held_lock(h: HostBuilder) -> Expr:
    lock: Expr = h.call("PyThread_allocate_lock")
    with h.when(lock):
        _wait_on(h, lock, 0)
    return lock


def _wait_on(h: HostBuilder, lock: Expr, microseconds: Scalar) -> None:
    h.call("PyThread_acquire_lock_timed", lock, microseconds, constant(0, "int32"), result="int32")


def _run_chunk(
    h: HostBuilder, function: Expr, frame: Expr, arguments: Expr, tasks: Expr, chunk: Expr, of: Expr
) -> None:
    with h.when(h.acquire(_at(frame, Frame.STOP)) == 0):
        h.call(
            function,
            frame,
            arguments,
            quotient(chunk * tasks, of),
            quotient((chunk + 1) * tasks, of),
        )


def poll(h: HostBuilder, frame: Expr) -> None:
    """Now and then lets Python's signal handlers run, and stops the call if one raises."""
    words, now = h.words(frame), h.ticks()
    h.return_if((now < words[Frame.NEXT_POLL]) | (words[Frame.INTERRUPTED] != 0))
    h.call("PyEval_RestoreThread", words[Frame.THREAD_STATE], result=None)
    with h.when(h.call("PyErr_CheckSignals", result="int32")):
        words[Frame.INTERRUPTED] = 1
        h.publish(_at(frame, Frame.STOP), 1)
    words[Frame.THREAD_STATE] = h.call("PyEval_SaveThread")
    words[Frame.NEXT_POLL] = h.ticks() + _ticks_in(h, words[Frame.POOL], _POLL_EVERY)


def should_stop(h: HostBuilder, frame: Expr) -> None:
    """For a long task, on any thread: polls if it may, and gives whether the call has stopped."""
    words = h.words(root := h.words(frame)[Frame.ROOT])
    with h.when(words[Frame.THREAD] == h.call("PyThread_get_thread_ident")):
        h.call("poll", root)
    h.return_if(True, h.acquire(_at(root, Frame.STOP)))


def work(h: HostBuilder, pool: Expr, me: Expr) -> None:
    """Runs chunks until none is unclaimed, and returns how many it ran.

    The job is read only while a chunk of it is held, for until then it cannot end.
    """
    job, finished = h.words(pool), h.variable(0)
    participants = h.acquire(_at(pool, Pool.PARTICIPANTS))
    for turn in h.range(participants):
        slot = _slot(pool, me + turn - select(me + turn >= participants, participants, 0))
        with h.repeat():
            run = h.acquire(slot)
            h.leave_if(~_has_chunks(run))
            with h.when(h.replace_if(slot, run, select(turn == 0, run + 1, run - (1 << 32)))):
                chunk = select(turn == 0, run & 0xFFFFFFFF, (run >> 32) - 1)
                frame, tasks = job[Pool.FRAME], job[Pool.TASKS]
                _run_chunk(
                    h,
                    job[Pool.FUNCTION],
                    frame,
                    job[Pool.ARGUMENTS],
                    tasks,
                    chunk,
                    job[Pool.CHUNKS],
                )
                finished.value += 1
                with h.when(me == 0):
                    h.call("poll", frame)
    h.return_if(True, finished.value)


def worker(h: HostBuilder, slot: Expr) -> None:
    """The life of a worker. It may sleep through a job: the others then take its chunks."""
    own = h.words(slot)
    pool, me = own[_Slot.POOL], own[_Slot.NUMBER]
    spin = _ticks_in(h, pool, _SPIN)
    deadline = h.variable(h.ticks() + spin)
    with h.repeat():
        with h.when(_has_chunks(h.acquire(slot))):
            with h.when(finished := h.call("work", pool, me)):
                h.atomic("add", _at(pool, Pool.DONE), finished)
            deadline.value = h.ticks() + spin
        h.pause()
        with h.when(h.ticks() > deadline.value):
            h.atomic("xchg", _at(slot, _Slot.IS_ASLEEP), 1)
            _wait_on(h, own[_Slot.LOCK], -1)
            deadline.value = h.ticks() + spin


def _start_workers(h: HostBuilder, pool: Expr) -> None:
    """Runs under the GIL, which keeps two callers from doing it at once."""
    state = h.words(pool)
    with h.when(state[Pool.NAP_LOCK] == 0):
        state[Pool.NAP_LOCK] = _held_lock(h)
    for number in h.range(state[Pool.STARTED] + 1, state[Pool.THREADS]):
        own = h.words(slot := _slot(pool, number))
        own[_Slot.POOL], own[_Slot.NUMBER], own[_Slot.LOCK] = pool, number, _held_lock(h)
        with h.when((own[_Slot.LOCK] != 0) & (state[Pool.NAP_LOCK] != 0)):
            h.call("PyThread_start_new_thread", h.address_of("worker"), slot)
        state[Pool.STARTED] = number


def leave_python(h: HostBuilder, frame: Expr) -> None:
    """Releases the GIL for the rest of the call."""
    words = h.words(frame)
    _start_workers(h, pool := words[Frame.POOL])
    words[Frame.THREAD] = h.call("PyThread_get_thread_ident")
    words[Frame.THREAD_STATE] = h.call("PyEval_SaveThread")
    words[Frame.NEXT_POLL] = h.ticks() + _ticks_in(h, pool, _POLL_EVERY)


def _deal(h: HostBuilder, pool: Expr, participants: Expr, chunks: Expr, wake: Expr) -> None:
    """Gives each thread its run of chunks, and wakes the first `wake` workers."""
    for thread in h.range(participants):
        first, end = (quotient((thread + edge) * chunks, participants) for edge in (0, 1))
        h.publish(_slot(pool, thread), first | (end << 32))
    for thread in h.range(1, at_most(participants, wake + 1)):
        flag = _at(slot := _slot(pool, thread), _Slot.IS_ASLEEP)
        with h.when(h.acquire(flag)):
            h.publish(flag, 0)
            h.call("PyThread_release_lock", h.words(slot)[_Slot.LOCK], result=None)


def _finish(h: HostBuilder, pool: Expr, chunks: Expr, began: Expr) -> None:
    """Works, then waits for the chunks that others hold. After a stall the caller stays alone."""
    state = h.words(pool)
    own = h.call("work", pool, 0)
    idle_from = h.ticks()
    patience = quotient(2 * (idle_from - began), at_least(own, 1)) + _ticks_in(h, pool, _STALL)
    with h.repeat():
        h.leave_if(h.acquire(_at(pool, Pool.DONE)) + own == chunks)
        h.pause()
        with h.when(h.ticks() - idle_from > patience):
            # The worker may be waiting for this very core.
            _wait_on(h, state[Pool.NAP_LOCK], 50)
        h.call("poll", state[Pool.FRAME])
    state[Pool.LAST_JOB] = now = h.ticks()
    with h.when(now - idle_from > patience):
        # A stall soon after the last time alone means that the cores are still taken.
        span, longest = 10 * (now - idle_from), _ticks_in(h, pool, _LONGEST_ALONE)
        is_again = now - state[Pool.ALONE_UNTIL] < span
        span = select(is_again, at_least(2 * state[Pool.ALONE_FOR], span), span)
        state[Pool.ALONE_FOR] = span = at_most(span, longest)
        state[Pool.ALONE_UNTIL] = now + span


def spread(
    h: HostBuilder, frame: Expr, arguments: Expr, function: Expr, tasks: Expr, nanoseconds: Expr
) -> None:
    """Runs `function(frame, arguments, first, last)` over `tasks`, which take about so long."""
    words = h.words(frame)
    h.return_if((tasks == 0) | (words[Frame.STOP] != 0))
    with h.when(nanoseconds < _SHARE_FROM):
        h.call(function, frame, arguments, 0, tasks)
        h.return_if(True)
    state, now = h.words(pool := words[Frame.POOL]), h.ticks()
    with h.when(words[Frame.THREAD_STATE] == 0):
        h.call("leave_python", frame)

    threads = at_most(state[Pool.THREADS], state[Pool.STARTED] + 1)
    fewest = at_most(quotient(nanoseconds, _LONGEST_CHUNK) + 1, at_most(tasks, _MAX_CHUNKS))
    wanted = at_most(quotient(nanoseconds, _SHORTEST_CHUNK), threads * _CHUNKS_PER_THREAD)
    participants = at_most(threads, at_most(wanted, tasks))
    # A multiple of the participants, so that all finish together.
    chunks = at_least(at_most(quotient(wanted, participants) * participants, tasks), fewest)
    is_shared = (participants > 1) & (now > state[Pool.ALONE_UNTIL])
    is_shared &= words[Frame.TRIAL] <= _TRIAL_ROUNDS
    with h.when(is_shared), h.when(h.replace_if(_at(pool, Pool.IS_BUSY), 0, 1)):
        job: dict[Pool, Scalar] = {
            Pool.FUNCTION: function,
            Pool.FRAME: frame,
            Pool.ARGUMENTS: arguments,
            Pool.TASKS: tasks,
            Pool.CHUNKS: chunks,
            Pool.PARTICIPANTS: participants,
            Pool.DONE: 0,
        }
        for word, value in job.items():
            h.publish(_at(pool, word), value)
        # In a burst of short jobs the later ones repay the waking.
        is_burst = now - state[Pool.LAST_JOB] < _ticks_in(h, pool, _SPIN // 2)
        state[Pool.BURST_BEGAN] = select(is_burst, state[Pool.BURST_BEGAN], now)
        _deal(
            h,
            pool,
            participants,
            chunks,
            select(is_burst, threads, quotient(nanoseconds, _WAKE_COST)),
        )
        _finish(h, pool, chunks, now)
        h.publish(_at(pool, Pool.IS_BUSY), 0)
        h.return_if(True)
    for chunk in h.range(fewest):
        _run_chunk(h, function, frame, arguments, tasks, chunk, fewest)
        h.call("poll", frame)


def try_alone(h: HostBuilder, frame: Expr, began: Expr) -> None:
    """Follows each round of a short program, once the workers have warmed up in any call.

    Between distant cores its data may take longer to move than to compute, and which cores the
    threads are on changes. So now and then a few rounds run alone, and the faster way is kept.
    """
    words, now = h.words(frame), h.ticks()
    state = h.words(pool := words[Frame.POOL])
    took, trial, warm_up = now - began, words[Frame.TRIAL], _ticks_in(h, pool, _WARM_UP)
    with h.when(trial == 0):
        is_short = (state[Pool.LAST_JOB] > began) & (took < _ticks_in(h, pool, _LONGEST_TRIED))
        due = at_least(state[Pool.NEXT_TRIAL], state[Pool.BURST_BEGAN] + warm_up)
        h.return_if(~is_short | (now < due))
        words[Frame.SHARED_TICKS], words[Frame.ALONE_TICKS] = took, 2 * took
    best = select(trial > _TRIAL_ROUNDS, Frame.ALONE_TICKS, Frame.SHARED_TICKS)
    words[best] = at_most(words[best], took)
    words[Frame.TRIAL] = select(trial < 2 * _TRIAL_ROUNDS, trial + 1, 0)
    with h.when(trial == 2 * _TRIAL_ROUNDS):
        pause = at_least(_ticks_in(h, pool, _TRIAL_EVERY), _ROUNDS_BETWEEN_TRIALS * took)
        state[Pool.NEXT_TRIAL] = until = now + pause
        with h.when(16 * words[Frame.ALONE_TICKS] < 15 * words[Frame.SHARED_TICKS]):
            state[Pool.ALONE_UNTIL] = at_least(state[Pool.ALONE_UNTIL], until - warm_up)


def resume_trial(h: HostBuilder, frame: Expr, table: Expr) -> None:
    """An epoch may have fewer rounds than a trial. This and `suspend_trial` run under the GIL."""
    words = h.words(frame)
    state = h.words(words[Frame.POOL])
    with h.when(state[Pool.TRIED] == table):
        for place, word in enumerate(_TRIAL_WORDS, Pool.TRIED + 1):
            words[word] = state[place]


def suspend_trial(h: HostBuilder, frame: Expr, table: Expr) -> None:
    words = h.words(frame)
    state = h.words(words[Frame.POOL])
    state[Pool.TRIED] = table
    for place, word in enumerate(_TRIAL_WORDS, Pool.TRIED + 1):
        state[place] = words[word]


def clock(h: HostBuilder) -> None:
    h.return_if(True, h.ticks())


FUNCTIONS = (poll, should_stop, work, worker, leave_python, spread, try_alone, clock)
