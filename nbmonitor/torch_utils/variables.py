"""Where the user's code keeps a model: in variables, their attributes and their items."""

import contextlib
import gc
import re
import sys
import traceback
from collections.abc import Collection, Iterator, Mapping
from inspect import CO_OPTIMIZED
from types import FrameType, MethodType, ModuleType
from typing import Any

from torch import nn

# A function's code or None for the globals, and a variable; or a class, and an attribute. Then
# comes a dict's key, if the model is in one.
Place = tuple[object, ...]

# A larger dict is data.
_MAX_ITEMS = 256
_PACKAGE = f"{__name__.partition('.')[0]}."
# IPython's names for the values of cells.
_CELL_VALUE = re.compile(r"_+\d*")


def global_places(variables: Mapping[str, Any]) -> Iterator[tuple[Place, nn.Module]]:
    """The modules that global variables name."""
    for name, value in list(variables.items()):
        if issubclass(type(value), nn.Module) and name[0] != "_":
            yield (None, name), value


def other_places(variables: Mapping[str, Any]) -> Iterator[tuple[Place, nn.Module]]:
    """Those in the running functions' variables, and inside what these or the globals name."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        is_ours = str(frame.f_globals.get("__name__")).startswith(_PACKAGE)
        if frame.f_code.co_flags & CO_OPTIMIZED and not is_ours:
            for name, value in _locals_of(frame).items():
                yield from _within((frame.f_code, name), value)
    for name, value in list(variables.items()):
        if name[0] != "_" and not issubclass(type(value), nn.Module):
            yield from _within((None, name), value)


def holders_of(model: nn.Module, ours: Collection[object]) -> list[object]:
    """The containers and objects that hold it, but for `ours`. This looks at every object."""
    # By id, since a closure over the model would be one more holder.
    ignored, target = {*map(id, ours)}, id(model)
    found = gc.get_referrers(model)
    return [each for each in found if id(each) not in ignored and _holds(each, target)]


def _holds(holder: Any, target: int) -> bool:
    if type(holder) is dict:
        keys = [key for key, value in list(holder.items()) if id(value) == target]
        return not (keys and all(type(key) is str and _CELL_VALUE.fullmatch(key) for key in keys))
    is_ours = str(type(holder).__module__).startswith(_PACKAGE)
    return not (is_ours or type(holder) in (FrameType, MethodType))


def _within(place: Place, value: Any, depth: int = 2) -> Iterator[tuple[Place, nn.Module]]:
    kind = type(value)
    if issubclass(kind, nn.Module):
        yield place, value
    elif kind is dict and depth and len(value) <= _MAX_ITEMS:
        for key, item in list(value.items()):
            if type(key) is str:
                yield from _within((*place, key), item, 0)
    elif depth > 1 and not issubclass(kind, type | ModuleType):
        # Past any `__getattr__`, which could run the user's code.
        with contextlib.suppress(AttributeError):
            for name, item in list(object.__getattribute__(value, "__dict__").items()):
                yield from _within((kind, name), item, 1)


def _locals_of(frame: FrameType) -> dict[str, Any]:
    shown, code = frame.f_locals, frame.f_code
    found = dict(shown)
    # Before Python 3.13 the frame keeps that dict, and in it what the function goes on to delete.
    # With more references, it is also the result of the user's `locals()`.
    if type(shown) is dict and sys.getrefcount(shown) <= 3 and frame.f_trace is None:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            shown.pop(name, None)
    return found
