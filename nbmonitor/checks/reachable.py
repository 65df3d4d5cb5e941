"""The Python state that a model's own code can reach, saved so that a repeat changes none."""

import contextlib
import sys
import sysconfig
import types
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from nbmonitor.checks.state import SavedState

_PLACES = map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))
# torch's folder stands for packages that are installed elsewhere.
_LIBRARIES = (
    *_PLACES,
    str(Path(torch.__file__).parents[1]),
    str(Path(__file__).parents[1]),
    "<frozen",
)
_MOST_ARRAY_BYTES = 2**24


class ReachableState(SavedState):
    """Also the user's plain objects and arrays, and the variables that `forward` names.

    Libraries' objects are left alone: a trainer or a queue may belong to another thread.
    """

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        # The classes of the objects met so far, and the names that the code met so far mentions.
        self._classes: set[type] = set()
        self._names = {"forward", "__call__"}
        super().__init__(roots)
        while methods := [each for each in self._methods() if id(each) not in self._seen]:
            for each in methods:
                self._save(each)

    def _methods(self) -> list[object]:
        found = (vars(kind).get(name) for kind in self._classes for name in self._names)
        return [each for each in found if each is not None]

    def _note(self, value: Any) -> Iterable[object]:
        if isinstance(value, types.MethodType | staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, types.FunctionType):
            return self._note_function(value)
        if isinstance(value, np.ndarray):
            if value.flags.writeable and value.nbytes <= _MOST_ARRAY_BYTES:
                self._rewinds.append(partial(np.copyto, value, value.copy()))
            return ()
        if _is_users(type(value)):
            self._classes.update(filter(_is_users, type(value).__mro__))
            return [*super()._note(value), getattr(value, "__dict__", None)]
        return super()._note(value)

    def _note_function(self, function: types.FunctionType) -> list[object]:
        parts = [getattr(function, "__wrapped__", None)]
        if function.__code__.co_filename.startswith(_LIBRARIES):
            return parts
        codes, variables = [function.__code__], function.__globals__
        for code in codes:
            codes += (each for each in code.co_consts if isinstance(each, types.CodeType))
        names = {name for code in codes for name in code.co_names}
        self._names |= names
        named = {name: variables[name] for name in names & variables.keys()}
        self._rewinds.append(partial(variables.update, named))
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It has yet to be assigned.
                parts.append(cell.cell_contents)
                self._rewinds.append(partial(setattr, cell, "cell_contents", parts[-1]))
        return [*parts, *named.values()]


def _is_users(kind: type) -> bool:
    """A notebook's classes have no file, and nor have the built-in ones."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or bool(file and not file.startswith(_LIBRARIES))
