"""The native loop that runs a program's instructions, and the encoding of those instructions.

An instruction refers to an array by an address, which is a pair of a buffer index and a byte offset. The frame holds
each buffer's base pointer for the current call.
"""

from collections.abc import Sequence

from vicinal.kernels.cpu.compiler.jit import Offsets, inline
from vicinal.kernels.cpu.parallel import thread_pool
from vicinal.kernels.cpu.parallel.atomics import call_openmp, to_byte_pointer, to_pointer
from vicinal.kernels.cpu.parallel.float_mode import get_float_mode
from vicinal.kernels.cpu.parallel.thread_pool import LINE_WORDS, get_task_counter, run_on_pool, run_tasks

Address = tuple[int, int]

ABSOLUTE_BUFFER, WORKSPACE_BUFFER, FIRST_ARGUMENT_BUFFER = range(3)
FINISHED, MISALIGNED = -1, -2
"""The values of POSITION, besides the index of the instruction at which the interpreter has paused."""

# The words of a frame, which is at the start of the workspace. The base pointers follow.
# ARRAY_LIST is the address of a Python list of ndarrays, or 0 if the caller has written their data pointers.
SELF, POSITION, NEXT_TASK, POOL_STATE, CODE, ARRAY_LIST, OPENMP_TABLE, OPENMP_THREAD_COUNT, BUFFERS = range(9)
# The words at the start of a program's code. Each argument's alignment mask follows, and then the instructions.
_OPENMP_WORKER, _LAUNCH_OFFSET, _ARGUMENT_COUNT, _ALIGNMENT_MASKS = range(4)
# The words of an instruction. A pause has an address and a byte count; a launch has the rest, then its operands.
_OPCODE, _LENGTH, _BUFFER, _OFFSET, _COUNT, _BATCH_SIZE, _THREAD_COUNT, _LAUNCH_WORDS = range(8)
_STOP, _LAUNCH, _PAUSE = range(3)
_COPIED_WORD_COUNT = thread_pool.OPERANDS - thread_pool.SCRATCH_STRIDE
_DATA_FIELD = object.__basicsize__  # in NumPy's ABI, an ndarray's data pointer follows the object header
_ITEMS_FIELD = list.__basicsize__ - 16  # CPython's list ends with a pointer to its items and their capacity

STOP_INSTRUCTION = [_STOP]


def encode_header(openmp_worker: int, launch_offset: int, alignments: Sequence[int]) -> list[int]:
    return [openmp_worker, launch_offset, len(alignments), *(alignment - 1 for alignment in alignments)]


def encode_launch(
    scratch: Address,
    task_count: int,
    batch_size: int,
    thread_count: int,
    function: tuple[int, int],
    arrays: Sequence[Address],
    scratch_offsets: Sequence[int],
) -> list[int]:
    """`function` is the addresses of the code and its constants. The last scratch offset is the stride per thread.

    The interpreter pauses after every `batch_size` tasks but the last.
    """
    *offsets, stride = scratch_offsets
    words = [*scratch, task_count, batch_size, thread_count, stride, *function, len(arrays), len(offsets)]
    words += [word for address in arrays for word in address] + offsets
    return [_LAUNCH, 2 + len(words), *words]


def encode_pause(flag: Address = (ABSOLUTE_BUFFER, 0), byte_count: int = -1) -> list[int]:
    """Returns to Python if any of `byte_count` bytes is non-zero; by default, always."""
    return [_PAUSE, _COUNT + 1, *flag, byte_count]


def count_launch_words(operand_count: int, thread_count: int) -> int:
    return thread_pool.OPERANDS + operand_count + (thread_count + 1) * LINE_WORDS


def run_instructions(frame: Offsets) -> None:
    """Run from the frame's POSITION to the next pause. A negative one, which the last call has left, starts a call."""
    code, buffers = to_pointer(frame[CODE]), frame + BUFFERS
    position = frame[POSITION]
    if position < 0:
        frame[NEXT_TASK] = 0
        if not _resolve_arguments(frame, code):
            frame[POSITION] = MISALIGNED
            return
        position = _ALIGNMENT_MASKS + code[_ARGUMENT_COUNT]
    while code[position] != _STOP:
        instruction = code + position
        address = buffers[instruction[_BUFFER]] + instruction[_OFFSET]
        if instruction[_OPCODE] == _LAUNCH:
            must_pause = _run_launch(frame, code, instruction, address)
        else:
            must_pause = instruction[_COUNT] < 0 or _is_any_byte_set(address, instruction[_COUNT])
        if must_pause:
            frame[POSITION] = position
            return
        position += instruction[_LENGTH]
    frame[POSITION] = FINISHED


@inline
def _resolve_arguments(frame: Offsets, code: Offsets) -> bool:
    """Set the base pointers. False if one is null or misaligned."""
    pointers = frame + (BUFFERS + FIRST_ARGUMENT_BUFFER)
    frame[BUFFERS + ABSOLUTE_BUFFER], frame[BUFFERS + WORKSPACE_BUFFER] = 0, frame[SELF]
    for index in range(code[_ARGUMENT_COUNT]):
        if frame[ARRAY_LIST]:
            items = to_pointer(to_pointer(frame[ARRAY_LIST] + _ITEMS_FIELD)[0])
            pointers[index] = to_pointer(items[index] + _DATA_FIELD)[0]
        elif pointers[index] == 0:
            return False
        if pointers[index] & code[_ALIGNMENT_MASKS + index]:
            return False
    return True


@inline
def _is_any_byte_set(address: int, byte_count: int) -> bool:
    flags, combined = to_byte_pointer(address), 0
    for index in range(byte_count):
        combined |= flags[index]
    return combined != 0


@inline
def _run_launch(frame: Offsets, code: Offsets, instruction: Offsets, scratch: int) -> bool:
    """Run the next batch of tasks. True if tasks remain."""
    launch_address = frame[SELF] + code[_LAUNCH_OFFSET]
    launch, buffers = to_pointer(launch_address), frame + BUFFERS
    stop = min(instruction[_COUNT], frame[NEXT_TASK] + instruction[_BATCH_SIZE])
    thread_count = instruction[_THREAD_COUNT] if frame[OPENMP_TABLE] or frame[POOL_STATE] else 1
    launch[thread_pool.SELF], launch[thread_pool.SCRATCH] = launch_address, scratch
    launch[thread_pool.FIRST_TASK], launch[thread_pool.STOP_TASK] = frame[NEXT_TASK], stop
    launch[thread_pool.THREAD_COUNT] = thread_count
    for index in range(_COPIED_WORD_COUNT):
        launch[thread_pool.SCRATCH_STRIDE + index] = instruction[_LAUNCH_WORDS + index]
    source, operands = instruction + (_LAUNCH_WORDS + _COPIED_WORD_COUNT), launch + thread_pool.OPERANDS
    array_count = launch[thread_pool.ARRAY_COUNT]
    for index in range(array_count):
        operands[index] = buffers[source[2 * index]] + source[2 * index + 1]
    for index in range(launch[thread_pool.SCRATCH_COUNT]):
        operands[array_count + index] = source[2 * array_count + index]
    for slot in range(thread_count):
        get_task_counter(launch, slot)[0] = 0

    if thread_count == 1:
        run_tasks(launch, 0)
    else:
        launch[thread_pool.FLOAT_MODE] = get_float_mode()
        if frame[OPENMP_TABLE]:  # on all its threads, because OpenMP ends those that a smaller region leaves out
            functions = to_pointer(frame[OPENMP_TABLE])
            launch[thread_pool.GET_THREAD_INDEX] = functions[1]
            call_openmp(functions[0], code[_OPENMP_WORKER], launch_address, frame[OPENMP_THREAD_COUNT])
        else:
            run_on_pool(to_pointer(frame[POOL_STATE]), launch)
    frame[NEXT_TASK] = stop if stop < instruction[_COUNT] else 0
    return stop < instruction[_COUNT]
