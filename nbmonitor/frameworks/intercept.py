"""Wraps one object's method, where a framework has no callback for what happens in it."""

import functools
from collections.abc import Callable
from typing import Any


def intercept(owner: object, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Make `owner.name(...)` call `around(original, ...)`. Returns a function that undoes it."""
    original, shadowed = getattr(owner, name), name in vars(owner)
    # A partial, unlike a closure, leaves `owner` fit to pickle.
    wrapper = functools.update_wrapper(functools.partial(around, original), original, updated=())
    setattr(owner, name, wrapper)
    return functools.partial(_restore, owner, name, wrapper, original if shadowed else None)


def _restore(owner: object, name: str, wrapper: object, shadowed: object) -> None:
    # If somebody has wrapped it since, their wrapper stays, and ours inside it.
    if vars(owner).get(name) is wrapper:
        if shadowed is None:
            delattr(owner, name)
        else:
            setattr(owner, name, shadowed)
