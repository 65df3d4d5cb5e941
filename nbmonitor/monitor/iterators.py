"""What `epochs`, `batches` and `validation` return: the user's `for` and `with` statements."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, Generic, TypeVar

from nbmonitor.errors import warn
from nbmonitor.monitor.loop import Loop
from nbmonitor.monitor.unwinding import ForLoop

T = TypeVar("T")


class Reiterable(Generic[T]):
    """Can be iterated again, and has the length of what it wraps, as a loader does."""

    def __init__(self, begin: Callable[[], Iterator[T]], source: Any) -> None:
        self._begin, self._source = begin, source
        self._under_way: Iterator[T] | None = None

    def __iter__(self) -> Iterator[T]:
        under_way, self._under_way = self._under_way, None
        return under_way or self._begin()

    def __next__(self) -> T:
        self._under_way = self._under_way or self._begin()
        return next(self._under_way)

    def __len__(self) -> int:
        return len(self._source)

    def __bool__(self) -> bool:
        return True


class Pass(contextlib.ContextDecorator):
    """Can be entered again, and warns if it never was: its batches would count as training."""

    def __init__(self, begin: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._begin, self._entered = begin, False
        self._under_way: list[contextlib.AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        self._entered = True
        begun = self._begin()
        begun.__enter__()
        self._under_way.append(begun)

    def __exit__(self, *error: Any) -> None:
        self._under_way.pop().__exit__(*error)

    def __del__(self) -> None:
        if not getattr(self, "_entered", True):
            warn(
                "validation() was called without `with`, so batches observed after it count as "
                "training. Write `with monitor.validation():` around the pass."
            )


def epochs(loop: Loop[Any], numbers: range) -> Iterator[int]:
    """Yield `numbers`, each as an epoch."""
    loop.end_epoch()
    loop.plan(epochs=len(numbers), last_epoch=numbers[-1] if numbers else None)
    statement = ForLoop()
    for epoch in numbers:
        if loop.should_stop:
            return
        loop.begin_epoch(epoch)
        try:
            yield epoch
        except GeneratorExit:
            # No listener may run here, where Python would swallow its exception.
            loop.leave_epoch(epoch)
            loop.exceptions.note_exit_from(statement)
            raise
        loop.end_epoch()


def batches(loop: Loop[Any], loader: Iterable[T]) -> Iterator[T]:
    """Yield the loader's batches, never reading ahead. A pass is never cut short."""
    loop.finish_left_epoch()
    loop.plan_batches(_length_of(loader))
    timer, statement = loop.fetch_timer(), ForLoop()
    if loop.phase is loop.training and loop.should_stop:
        return
    timer.start()
    for batch in loader:
        if not loop.closed:
            loop.begin_batch(batch, timer.stop(batch))
        try:
            yield batch
        except GeneratorExit:
            loop.exceptions.note_exit_from(statement)
            raise
        del batch
        loop.release_batch()
        if loop.phase is loop.training and loop.should_stop:
            return
        timer.start()


def _length_of(loader: object) -> int | None:
    """A loader over an iterable dataset raises."""
    try:
        return len(loader) if isinstance(loader, Sized) else None
    except (TypeError, NotImplementedError):
        return None
