"""Runs the monitor's own work so that it cannot stop training: an error becomes a gap."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from nbmonitor import signals
from nbmonitor.errors import SpreadValueError, warn
from nbmonitor.records import Entry, Topic
from nbmonitor.redaction import Redactor
from nbmonitor.session.position import Position

# After this many gaps of one kind, the rest share one entry.
_SEPARATE_GAPS = 20


class Guard:
    """`with guard("gradients"):` catches errors and adds the time taken to `seconds_by_task`.

    `annotation` marks that work, for a profiler to leave it out.
    """

    def __init__(
        self, emit: Callable[[Entry], None], position: Position, redactor: Redactor
    ) -> None:
        self._emit, self._position, self._redactor = emit, position, redactor
        self._counts: Counter[tuple[str, str]] = Counter()
        self._unwritten: dict[tuple[str, str], Entry] = {}
        self._said: set[tuple[str, ...]] = set()
        self._first_own_step: int | None = None
        self._has_left_own_step = False
        self.seconds = 0.0
        self.seconds_by_task: defaultdict[str, float] = defaultdict(float)
        self.annotation: Callable[[], Any] | None = None

    @property
    def is_strict(self) -> bool:
        """Until the run's first step has ended, bad input raises: no training can be lost yet."""
        return not (self._position.step or self._has_left_own_step)

    def take_over(self, earlier: "Guard") -> None:
        """Go on from where the same loop was in an earlier session."""
        self._has_left_own_step |= not earlier.is_strict

    def note_own_step(self, step: int) -> None:
        """The user logs at a step of their own. A second one is as good as a step's end."""
        if self._first_own_step is None:
            self._first_own_step = step
        self._has_left_own_step |= step != self._first_own_step

    @contextlib.contextmanager
    def __call__(self, what: str) -> Iterator[None]:
        began, before = time.perf_counter(), self.seconds
        try:
            with (self.annotation or contextlib.nullcontext)():
                yield
        except Exception as error:
            self.failed(what, error)
        finally:
            # Less the time of any guards inside this one.
            own = time.perf_counter() - began - (self.seconds - before)
            self.seconds += own
            self.seconds_by_task[what] += own

    def bad_input(
        self, what: str, error: Exception, step: int | None = None, **about: object
    ) -> None:
        """The user's input for `what` could not be used."""
        # One rank's error would leave the others waiting.
        if self.is_strict and not isinstance(error, SpreadValueError):
            raise error
        self.failed(what, error, step, **about)

    def failed(self, what: str, error: Exception, step: int | None = None, **about: object) -> None:
        """`what` could not be recorded at `step`, by default the open one. Warns once.

        `about` may give a logged value's `name`, and the `own_step` at which it was logged.
        """
        if signals.is_interrupt(error):
            raise error
        step = self._position.open_step if step is None else step
        key, reason = (what, type(error).__name__), str(error) or type(error).__name__
        about = {field: value for field, value in about.items() if value is not None}
        self._counts[key] += 1
        if self._counts[key] <= _SEPARATE_GAPS:
            data = {"what": what, "reason": reason, "last_step": step, **about}
            self._emit(Entry(step, "gap", data))
        else:
            data = {"what": what, "reason": f"At some or all steps: {reason}", "last_step": step}
            earlier = self._unwritten.get(key, Entry(step, "gap", about))
            if "name" in about and earlier.data.get("name") == about["name"]:
                data["name"] = about["name"]
            self._unwritten[key] = Entry(earlier.step, "gap", data)
        if self._counts[key] == 1:
            cause = self._redactor.text(reason.rstrip("."))
            subject = f"{what} ({about['name']!r})" if "name" in about else what
            warn(
                f"Step {about.get('own_step', step)}: could not record {subject}: {cause}. "
                "Training goes on; run.gaps lists any repeats."
            )

    def unavailable(self, what: str, reason: str, *, loudly: bool = False) -> None:
        """`what` cannot be had from now on, through nobody's fault. Said once."""
        if self._say_once("gap", what=what, reason=reason) and loudly:
            warn(f"Not recording {what}: {self._redactor.text(reason)}.")

    def label(self, about: str, text: str) -> None:
        """Qualify what is recorded. Said once."""
        self._say_once("label", about=about, text=text)

    def write_repeats(self) -> None:
        """Record the gaps that share an entry."""
        while self._unwritten:
            self._emit(self._unwritten.popitem()[1])

    def _say_once(self, topic: Topic, **data: str) -> bool:
        if is_new := (*data.values(),) not in self._said:
            self._said.add((*data.values(),))
            self._emit(Entry(self._position.open_step, topic, data))
        return is_new
