"""Reads the code of the loop that is running, to see whether each round ends in `monitor.step`.

Without a model, a wrong yes would make one step of a whole run. So any doubt gives no.
"""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
# The next instruction does not follow these.
_ENDS = (
    "JUMP_FORWARD",
    "JUMP_BACKWARD",
    "JUMP_ABSOLUTE",
    "RETURN_V",
    "RETURN_C",
    "RERAISE",
    "RAISE",
)
ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def running_loop_steps(is_monitor: Callable[[object], bool]) -> bool:
    """Whether a caller is in a loop that, whatever happens, goes on to use a monitor's `step`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if "step" in frame.f_code.co_names:
            for path in _stepped(frame.f_code, frame.f_lasti):
                if is_monitor(_look_up(frame, path)):
                    return True
        frame = frame.f_back
    return False


def loaded_name(load: dis.Instruction) -> str:
    """The variable or attribute that it loads last. Python 3.13 loads two variables at once."""
    return str(load.argval[-1] if type(load.argval) is tuple else load.argval)


@functools.lru_cache(maxsize=64)
def _stepped(code: CodeType, offset: int) -> list[list[str]]:
    """Each `a.b` of an `a.b.step` that is in a loop around this instruction, and in no branch."""
    found = []
    for loop in _loops([*dis.get_instructions(code)], offset):
        for index, access in enumerate(loop):
            is_step = access.opname in ATTRIBUTE_LOADS and access.argval == "step"
            if is_step and not _may_skip(loop, index):
                found.append(_path(loop[:index]))
    return found


def _loops(instructions: list[dis.Instruction], offset: int) -> Iterator[list[dis.Instruction]]:
    """Those around the offset. A loop ends in a jump back that needs no exception to be reached."""
    for jump in instructions:
        if jump.opcode in _JUMPS and jump.argval <= offset <= jump.offset:
            body = [each for each in instructions if jump.argval <= each.offset <= jump.offset]
            reached = {body[0].offset}
            for each, following in itertools.pairwise(body):
                if each.offset in reached:
                    reached.update([each.argval] * (each.opcode in _JUMPS))
                    reached.update([following.offset] * (not each.opname.startswith(_ENDS)))
            if jump.offset in reached:
                yield [each for each in body if each.opname != "EXTENDED_ARG"]


def _may_skip(loop: Sequence[dis.Instruction], index: int) -> bool:
    """Whether a jump leads past this instruction, other than the one that ends a `for` loop."""
    start, offset = loop[0].offset, loop[index].offset
    jumps = (each for each in loop[:index] if each.opcode in _JUMPS)
    return any(
        not start < each.argval <= offset
        for each in jumps
        if each is not loop[0] or each.opname != "FOR_ITER"
    )


def _path(before: Sequence[dis.Instruction]) -> list[str]:
    """The variable and the attributes that these instructions load last."""
    path: list[str] = []
    for each in reversed(before):
        path.insert(0, loaded_name(each))
        if each.opname not in ATTRIBUTE_LOADS:
            break
    return path


def _look_up(frame: FrameType, path: list[str]) -> object:
    """Without running a property."""
    name, *attributes = path or [""]
    found = frame.f_locals.get(name, frame.f_globals.get(name))
    for attribute in attributes:
        found = inspect.getattr_static(found, attribute, None)
    return found
