"""The data among the arguments of the model's calls."""

import functools
import inspect
import re
from typing import Any

from torch import Tensor

from nbmonitor.torch_utils.nested import leaves
from nbmonitor.torch_utils.outer_calls import OuterCall
from nbmonitor.torch_utils.readable import is_readable

_NOT_DATA = re.compile(r"mask|position|token_type|length|label|target|cache", re.IGNORECASE)
_MOST_INPUTS = 4


def inputs_of(call: OuterCall) -> dict[str, Tensor]:
    """A call's first tensors, by their arguments' names, without masks, labels and the like."""
    names = _argument_names(type(call.module))
    given = [(names[i] if i < len(names) else str(i), each) for i, each in enumerate(call.args)]
    found: dict[str, Tensor] = {}
    for name, value in (*given, *call.kwargs.items()):
        for path, leaf in [("", value)] if type(value) is Tensor else leaves(value, 2, Tensor):
            if is_readable(leaf) and _is_data(name + path):
                found[name + path] = leaf
                if len(found) == _MOST_INPUTS:
                    return found
    return found


def fed_calls(calls: list[OuterCall]) -> list[OuterCall]:
    """The calls with a graph whose inputs come from no other such call."""
    return [each for each in calls if each.nodes and not each.follows_others]


@functools.lru_cache(256)
def _is_data(name: str) -> bool:
    return not _NOT_DATA.search(name)


@functools.lru_cache(64)
def _names_of(code: Any) -> tuple[str, ...]:
    return tuple(code.co_varnames[1 : code.co_argcount])


def _argument_names(kind: type) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(inspect.getattr_static(kind, "forward")), "__code__", None)
    return _names_of(code) if code else ()
