"""Running a program's stages on several threads.

The leader gives each thread a range of a stage's tasks. A thread works through its own range from
the front, then takes from the back of the others'. A stage ends when its tasks are done, whoever
did them, so a thread that is asleep or has lost its core holds nobody up.
"""

from typing import Any

from llvmlite import ir
from numba import types

from fleetwing.kernels.cpu.native.kernel import kernel
from fleetwing.kernels.cpu.native.memory import Memory, read
from fleetwing.kernels.cpu.native.types import I32, I64, Pointer, call, inline, primitive
from fleetwing.kernels.cpu.threads import HEADER, LINE_WORDS, PENDING, RANGES, RUNNING, STAGE

SPINS = 500  # Then a waiting thread offers its core to whoever else wants it.
YIELDS = 3000  # Then, between programs, a worker goes to sleep: after a millisecond or two.
END = 1 << 32  # A range is one word: end * END + first.


def _word(builder: Any, address: Any) -> Any:
    return builder.bitcast(address, I64.as_pointer())


@primitive
def observe(pointer: Any) -> Any:
    return types.int64, lambda b, address: b.load_atomic(_word(b, address), "acquire", 8)


@primitive
def publish(pointer: Any, value: Any) -> Any:
    return types.void, lambda b, address, x: b.store_atomic(x, _word(b, address), "release", 8)


@primitive
def subtract(pointer: Any, value: Any) -> Any:
    return types.void, lambda b, address, x: b.atomic_rmw("sub", _word(b, address), x, "acq_rel")


@primitive
def exchange(pointer: Any, old: Any, new: Any) -> Any:
    def emit(builder: Any, address: Any, expected: Any, value: Any) -> Any:
        pair = builder.cmpxchg(_word(builder, address), expected, value, "acq_rel", "acquire")
        return builder.extract_value(pair, 1)

    return types.boolean, emit


@primitive
def run_task(stage: Any, task: Any) -> Any:
    """run_task(stage, task): `stage` is the address of a stage, as an integer."""

    def emit(builder: Any, address: Any, index: Any) -> None:
        words = builder.inttoptr(address, I64.as_pointer())
        entry = read(builder, words, ir.FunctionType(ir.VoidType(), [words.type, I64]).as_pointer())
        builder.call(entry, [builder.gep(words, [I64(HEADER)]), index])

    return types.void, emit


@primitive
def address_of(pointer: Any) -> Any:
    return types.int64, lambda builder, address: builder.ptrtoint(address, I64)


@primitive
def pause() -> Any:
    def emit(builder: Any) -> None:
        if builder.module.triple.startswith("x86"):
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void, emit


@primitive
def give_way() -> Any:
    return types.void, lambda builder: call(builder, "sched_yield", I32)


@inline
def wait(waited: int) -> None:
    if waited < SPINS:
        pause()
    else:
        give_way()


@inline
def work(state: Pointer, me: int, threads: int) -> None:
    done = 0
    for other in range(threads):
        word = state + RANGES + (me + other) % threads * LINE_WORDS
        while True:
            seen = observe(word)
            first, end = seen & (END - 1), seen >> 32
            if first >= end:
                break
            if exchange(word, seen, seen - END if other else seen + 1):
                # Only now is the stage known: it cannot end while we owe it a task.
                run_task(observe(state + STAGE), end - 1 if other else first)
                done += 1
    if done:
        subtract(state + PENDING, done)


def lead(memory: Memory) -> Any:
    @kernel(state="int64", stage="int64")
    def run(threads: int, state: Pointer, stage: Pointer) -> None:
        while stage[0]:
            tasks = stage[1]
            if threads == 1 or tasks == 1:
                for task in range(tasks):
                    run_task(address_of(stage), task)
            else:
                publish(state + STAGE, address_of(stage))
                publish(state + PENDING, tasks)
                for thread in range(threads):
                    first, end = tasks * thread // threads, tasks * (thread + 1) // threads
                    publish(state + RANGES + thread * LINE_WORDS, end * END + first)
                work(state, 0, threads)
                waited = 0
                while observe(state + PENDING):
                    wait(waited)
                    waited += 1
            stage += stage[2]

    return run


def follow(memory: Memory) -> Any:
    @kernel(state="int64")
    def run(me: int, state: Pointer, threads: int) -> None:
        waited = 0
        while waited < SPINS + YIELDS or observe(state + RUNNING):
            seen = observe(state + RANGES + me * LINE_WORDS)
            if seen & (END - 1) < seen >> 32:
                work(state, me, threads)
                waited = 0
            else:
                wait(waited)
                waited += 1

    return run
