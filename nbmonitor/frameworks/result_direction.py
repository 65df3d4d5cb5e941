"""Whether a number rises or falls with the model's error, from the calls of torch that made it.

An error begins at a loss function, a distance or a squared difference. PSNR and R² turn it round.
Any call that is not known to keep or reverse the order leaves the direction unknown.
"""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_ERROR = re.compile("loss|cross_entropy|kl_div|dist")
_MAGNITUDE = re.compile("abs|square|pow|norm|(linalg_)?vector_norm")
_KEEPS = re.compile(
    "sum|mean|log|log10|log2|exp|sqrt|clone|detach|float|double|to|cpu|squeeze|view|reshape"
    "|flatten|getitem"
)
_ARITHMETIC = re.compile("(r?)i?(add|sub|mul|div|truediv)")
# A difference has no direction until its sign is taken away. A selection is of fixed values.
_FALLS, _UNKNOWN, _RISES, _DIFFERENCE, _SELECTION = -1, 0, 1, 2, 3


class Directions:
    """`is_fixed` tells a tensor that does not depend on the model."""

    def __init__(self, is_fixed: Callable[[Tensor], bool]) -> None:
        self._is_fixed, self._known = is_fixed, WeakIdKeyDictionary()

    def falls_with_error(self, value: Any) -> bool:
        """Whether higher is surely better."""
        return self._of(value) == _FALLS

    def note(self, name: str, args: Sequence[Any], keywords: Collection[str], result: Any) -> None:
        """A call of torch has returned. Call it before `is_fixed` hears of that."""
        if name == "setitem":
            if not self._is_constant(args[2]):
                self._known[args[0]] = self._of(args[2]) if self._is_fixed(args[0]) else _UNKNOWN
        elif isinstance(result, Tensor):
            # `add` and `sub` multiply their second operand by it.
            self._known[result] = _UNKNOWN if "alpha" in keywords else self._after(name, *args[:2])

    def _after(self, name: str, first: Any = None, second: Any = None) -> int:
        own = self._of(first)
        if _ERROR.search(name) or "similarity" in name:
            return _FALLS if "similarity" in name else _RISES
        if name == "getitem" and self._is_constant(first):
            return _SELECTION
        if own == _DIFFERENCE and (_MAGNITUDE.fullmatch(name) or first is second):
            return _RISES
        if found := _ARITHMETIC.fullmatch(name):
            return self._combined(found[2], *((second, first) if found[1] else (first, second)))
        if own == _DIFFERENCE:
            return _UNKNOWN
        return -own if name == "neg" else own if _KEEPS.fullmatch(name) else _UNKNOWN

    def _combined(self, operator: str, left: Any, right: Any) -> int:
        own, other = self._of(left), self._of(right)
        if not {own, other} & {_FALLS, _RISES} or _DIFFERENCE in (own, other):
            return _DIFFERENCE if operator == "sub" else _UNKNOWN
        other = other if operator in ("add", "mul") else -other
        if not (constants := [each for each in (left, right) if self._is_constant(each)]):
            return own if own == other and operator in ("add", "sub") else _UNKNOWN
        direction, constant = own or other, constants[0]
        if operator in ("add", "sub"):
            return direction
        if isinstance(constant, Tensor):
            # Negative ones are labels, which another batch may have the other way round.
            return direction if (constant >= 0).all() else _UNKNOWN
        return direction if constant >= 0 else -direction

    def _of(self, value: Any) -> int:
        return _UNKNOWN if self._is_constant(value) else int(self._known.get(value, _UNKNOWN))

    def _is_constant(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return True
        return self._is_fixed(value) or self._known.get(value) == _SELECTION
