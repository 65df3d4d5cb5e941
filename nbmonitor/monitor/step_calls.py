"""Tells a loop that only logs from one that logs each of a step's several updates.

They do the same until the second calls `step`, so only their code can say which this is. Where
it is in doubt, the answer is that `step` will come.
"""

import dis
import itertools
import os
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from nbmonitor.monitor.loop_code import ATTRIBUTE_LOADS, loaded_name

_MONITORS_METHODS = ("log", "observe", "batches", "epochs", "validation")
_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (
        *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
        os.path.dirname(os.path.dirname(__file__)),
    )
)


def caller_may_step() -> bool:
    """Whether the running code, or a function that it names, calls `step` on a monitor."""
    stepped: set[str] = set()
    monitors: set[str] = set()
    for code in _reachable(sys._getframe(1)):
        if "step" in code.co_names or "log" in code.co_names:
            for owner, access in itertools.pairwise(dis.get_instructions(code)):
                if access.opname in ATTRIBUTE_LOADS:
                    name = loaded_name(owner)
                    stepped.update([name] * (access.argval == "step"))
                    monitors.update([name] * (access.argval in _MONITORS_METHODS))
    return any(name in monitors or "mon" in name.lower() for name in stepped - {"self"})


def _reachable(frame: FrameType | None) -> Iterator[CodeType]:
    waiting: list[tuple[CodeType, dict[str, Any]]] = []
    while frame is not None:
        # The user's trainer may be installed too, so only what it names is left out.
        if not frame.f_code.co_filename.startswith(_LIBRARIES[-1]):
            waiting.append((frame.f_code, frame.f_globals))
        frame = frame.f_back
    seen = {code for code, _ in waiting}
    while waiting:
        code, variables = waiting.pop()
        yield code
        if _is_installed(code):
            continue
        classes = [each for each in list(variables.values()) if issubclass(type(each), type)]
        spaces = [variables, *map(vars, classes)]
        named = (space.get(name) for space in spaces for name in code.co_names)
        found = [(f.__code__, f.__globals__) for f in named if type(f) is FunctionType]
        found += [(each, variables) for each in code.co_consts if type(each) is CodeType]
        for other, its_variables in found:
            if other not in seen and not _is_installed(other):
                seen.add(other)
                waiting.append((other, its_variables))


def _is_installed(code: CodeType) -> bool:
    """Whether it is a library's, or ours."""
    return code.co_filename.startswith(_LIBRARIES)
