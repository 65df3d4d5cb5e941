"""What the user logs: numbers and media, at the loop's steps or at steps of their own."""

import numbers
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, SupportsFloat

from nbmonitor import signals
from nbmonitor.host_numbers import host_number
from nbmonitor.media import Arrays, Captured, capture
from nbmonitor.session.guard import Guard
from nbmonitor.session.media_encoder import MediaEncoder
from nbmonitor.session.queue import RecordQueue
from nbmonitor.session.rows import OwnPoint
from nbmonitor.session.series import SeriesRegistry, check_name

_DEEPEST = 32
_KINDS = "To keep it whole, log it as nbmonitor.Histogram, Image, Audio, Video or a DataFrame."


class Logged(NamedTuple):
    """One call's good values, by name."""

    numbers: dict[str, SupportsFloat]
    media: dict[str, Captured]


class Logger:
    """Without an `encoder`, as on a rank that has no file, media are checked and dropped.

    A loop over a model replaces `read_number` with one that waits for no device.
    """

    def __init__(
        self, queue: RecordQueue, guard: Guard, series: SeriesRegistry, encoder: MediaEncoder | None
    ) -> None:
        self._queue, self._guard, self._series, self._encoder = queue, guard, series, encoder
        self.read_number: Callable[[str, Any], SupportsFloat] = host_number
        # How many times something has been logged at a step of its own.
        self.own_calls = 0
        # The monitor may compute this series only because it is the goal, so it is never refused.
        self.goal: str | None = None

    def read(
        self, values: Any, step: int, in_pass: str | None, own_step: int | None = None
    ) -> Logged:
        """The good values of a call of `log`, with their names claimed and any pass's prefix."""
        good = Logged({}, {})
        if not isinstance(values, Mapping):
            advice = f"log takes a dict of values by name, not {type(values).__name__}."
            self._guard.bad_input("logged values", TypeError(advice), step, own_step=own_step)
            return good
        for key, value in _flat(values, 0):
            name = None
            try:
                name = f"{in_pass}/{check_name('log', key)}" if in_pass else check_name("log", key)
                if type(value) is not float and (copy := capture(value)) is not None:
                    self._series.claim_media(name)
                    good.media[name] = copy
                else:
                    number = value if type(value) is float else self._number(key, value)
                    if name == self.goal:
                        name = self._series.claim_apart(
                            name, in_pass, own_steps=own_step is not None
                        )
                    else:
                        self._series.claim_logged(name, in_pass, own_steps=own_step is not None)
                    good.numbers[name] = number
            except Exception as error:
                self._guard.bad_input("logged values", error, step, name=name, own_step=own_step)
        return good

    def record_media(self, media: Mapping[str, Captured], step: int, *, wait: bool = True) -> None:
        """Record media at a step of the loop's, after a `wait` if the encoder is far behind."""
        self._encode(media, step, time.time(), own=False, wait=wait)

    def record_point(self, name: str, step: int, when: float, value: SupportsFloat) -> None:
        """Record a point of a series that has been claimed, at a step of the user's own."""
        self.own_calls += 1
        # Twice as quick as the class's own constructor.
        self._queue.put(tuple.__new__(OwnPoint, (name, step, when, value)))

    def record_own(self, logged: Logged, step: int, when: float) -> None:
        """`record_point` for each value, media too."""
        for name, value in logged.numbers.items():
            self.record_point(name, step, when, value)
        self.own_calls += len(logged.media)
        self._encode(logged.media, step, when, own=True)

    def _encode(
        self, media: Mapping[str, Captured], step: int, when: float, *, own: bool, wait: bool = True
    ) -> None:
        if self._encoder is not None and media:
            with signals.deferred():
                for name, value in media.items():
                    if wait:
                        self._encoder.make_room()
                    self._encoder.submit(name, step, when, value, own=own)

    def _number(self, name: str, value: Any) -> SupportsFloat:
        try:
            return self.read_number(f"log: {name!r}", value)
        except (TypeError, ValueError) as error:
            if type(error) in (TypeError, ValueError) and hasattr(value, "__len__"):
                raise type(error)(f"{error} {_KINDS}") from None
            raise


def _flat(values: Mapping[Any, Any], depth: int) -> Iterator[tuple[Any, Any]]:
    """Nested keys, joined by slashes. Numbers, such as those of classes, may be inner keys."""
    for key, value in values.items():
        name = str(key) if depth and isinstance(key, numbers.Real) else key
        is_nested = type(value) is not float and isinstance(value, Mapping)
        is_nested = is_nested and not isinstance(value, Arrays)
        if is_nested and isinstance(name, str) and depth < _DEEPEST:
            for inner, leaf in _flat(value, depth + 1):
                yield f"{name}/{inner}" if isinstance(inner, str) else inner, leaf
                if isinstance(leaf, Mapping) and not isinstance(leaf, Arrays):
                    # Too deep, as a dict that holds itself is.
                    return
        else:
            yield name, value
