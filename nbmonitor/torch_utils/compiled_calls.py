"""Tells when compiled code starts and ends, without a trace in its graphs, guards or modules.

Every way of compiling ends in one wrapper, which switches dynamo on before the call and off after
it. That switch is replaced while anybody follows.
"""

import functools
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import torch

from nbmonitor.torch_utils import internals
from nbmonitor.torch_utils.internals import CompiledCall


class Follower(Protocol):
    """Hears of each outermost compiled call, while dynamo is off."""

    def compiled_started(self, call: CompiledCall) -> None:
        """No guard has been checked yet."""

    def compiled_ended(self, call: CompiledCall) -> None:
        """It has returned or raised."""


class _CompiledCalls:
    def __init__(self) -> None:
        self._followers: list[Follower] = []
        # By thread: the wrapper's frame.
        self._running: dict[int, FrameType] = {}
        self._undo: list[Callable[[], None]] = []

    @property
    def any_running(self) -> bool:
        """Whether some thread is in compiled code."""
        return bool(self._running)

    def follow(self, follower: Follower) -> None:
        """From now on, even if the compiler has yet to be loaded."""
        if follower not in self._followers:
            self._followers.append(follower)
        if not internals.compiler_is_loaded():
            if self not in sys.meta_path:
                sys.meta_path.insert(0, self)
            return
        self._listen()
        for frame, _ in traceback.walk_stack(None):
            if internals.is_compiled_call(frame):
                self._running[threading.get_ident()] = frame

    def unfollow(self, follower: Follower) -> None:
        """The last to go leaves torch as it was."""
        if follower in self._followers:
            self._followers.remove(follower)
        if not self._followers:
            if self in sys.meta_path:
                sys.meta_path.remove(self)
            for undo in self._undo:
                undo()
            self._undo, self._running = [], {}

    def find_spec(self, *_: Any, **__: Any) -> None:
        """As an import finder, this only waits for the compiler, which takes seconds to load."""
        if self._followers and internals.has_compiler_switch():
            self._listen()

    def _listen(self) -> None:
        if self._undo:
            return
        # A strict export fails if there is any global hook.
        export = CompiledCall(None, (), (), {}, ())
        self._undo = [
            internals.around_compiler_switch(self._switch),
            internals.around_strict_export(
                functools.partial(self._started, export), functools.partial(self._ended, export)
            ),
        ]

    def _started(self, call: CompiledCall) -> None:
        for follower in [*self._followers]:
            follower.compiled_started(call)

    def _ended(self, call: CompiledCall) -> None:
        for follower in [*self._followers]:
            follower.compiled_ended(call)

    def _switch(self, frame: FrameType, on: bool) -> None:
        thread = threading.get_ident()
        if self._running.get(thread) is frame:
            del self._running[thread]
            self._ended(internals.compiled_call(frame))
        elif on and thread not in self._running and internals.is_compiled_call(frame):
            self._running[thread] = frame
            self._started(internals.compiled_call(frame))


compiled_calls = _CompiledCalls()


def uncompiled(hook: Callable[[Any], None]) -> Callable[[Any], None]:
    """A tensor hook that dynamo leaves alone when a compiled function calls `backward`."""
    return functools.partial(_disabled_call(), hook) if internals.compiler_is_loaded() else hook


@functools.cache
def _disabled_call() -> Callable[..., None]:
    call: Callable[..., None] = torch.compiler.disable(lambda hook, gradient: hook(gradient))
    return call
