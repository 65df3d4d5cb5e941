"""Tells a `for` loop that an exception leaves from one that `break` or `return` does.

A generator gets the same `GeneratorExit` either way. But the loop's frame then stands at the
instruction that drops the iterator, or at whichever one raised.
"""

import dis
import functools
import inspect
import sys
from types import CodeType, FrameType


class ForLoop:
    """The `for` statement that is asking the calling generator for an item, if one is."""

    def __init__(self) -> None:
        frame = _consumer()
        self._frame_id = id(frame)
        self._code = frame.f_code if frame else None
        self._head = frame.f_lasti if frame else 0

    def is_unwinding(self) -> bool:
        """For the generator's `GeneratorExit`: whether an exception in the body caused it."""
        frame = _consumer()
        if frame is None or id(frame) != self._frame_id or frame.f_code is not self._code:
            return False
        head, now = (
            _instruction(frame.f_code, self._head),
            _instruction(frame.f_code, frame.f_lasti),
        )
        in_body = head.opname == "FOR_ITER" and head.offset < now.offset < head.argval
        return in_body and not now.opname.startswith(("POP_TOP", "POP_ITER", "RETURN"))


def _consumer() -> FrameType | None:
    """The nearest frame of the user's that is not a generator, such as tqdm's."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and (
        frame.f_code.co_flags & inspect.CO_GENERATOR
        or frame.f_globals.get("__name__", "").startswith("nbmonitor.")
    ):
        frame = frame.f_back
    return frame


@functools.lru_cache(maxsize=64)
def _instruction(code: CodeType, offset: int) -> dis.Instruction:
    """A frame's offset may lie in the caches that follow its instruction."""
    return [each for each in dis.get_instructions(code) if each.offset <= offset][-1]
