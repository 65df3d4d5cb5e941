"""Turns what goes wrong into one warning and a gap with its reason."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator

from nbmonitor.errors import warn
from nbmonitor.records import Entry
from nbmonitor.redaction import Redactor

# After this many gaps of one kind, the rest share one entry.
_SEPARATE_GAPS = 20


class Problems:
    """While `strict`, which is until the first step has ended, misuse raises instead."""

    def __init__(
        self, emit: Callable[[Entry], None], step: Callable[[], int], redactor: Redactor
    ) -> None:
        self._emit, self._step, self._redactor = emit, step, redactor
        self._counts: Counter[tuple[str, str]] = Counter()
        self._unwritten: dict[tuple[str, str], Entry] = {}
        self._said: set[tuple[str, str]] = set()
        self.strict = True

    def misuse(self, what: str, error: Exception, step: int | None = None) -> None:
        """The user's input for `what` was bad."""
        if self.strict:
            raise error
        self.fault(what, error, step)

    def fault(self, what: str, error: Exception, step: int | None = None) -> None:
        """`what` could not be recorded at `step`, by default the open one."""
        step, key = self._step() if step is None else step, (what, type(error).__name__)
        reason = str(error) or type(error).__name__
        self._counts[key] += 1
        if self._counts[key] <= _SEPARATE_GAPS:
            self._emit(Entry(step, "gap", {"what": what, "reason": reason, "last_step": step}))
        else:
            first = self._unwritten[key].step if key in self._unwritten else step
            data = {"what": what, "reason": f"At some or all steps: {reason}", "last_step": step}
            self._unwritten[key] = Entry(first, "gap", data)
        if self._counts[key] == 1:
            cause = self._redactor.text(reason.rstrip("."))
            warn(
                f"Step {step}: could not record {what}: {cause}. Training goes on; "
                "run.gaps lists any repeats."
            )

    @contextlib.contextmanager
    def guard(self, what: str) -> Iterator[None]:
        """Our own work, which must never stop training."""
        try:
            yield
        except Exception as error:
            self.fault(what, error)

    def missing(self, what: str, reason: str, *, loudly: bool = False) -> None:
        """`what` cannot be had from now on, through nobody's fault. Said once."""
        if self._is_new(what, reason):
            self._emit(Entry(self._step(), "gap", {"what": what, "reason": reason}))
            if loudly:
                warn(f"Not recording {what}: {self._redactor.text(reason)}.")

    def label(self, about: str, text: str) -> None:
        """Qualify what is recorded. Said once."""
        if self._is_new(about, text):
            self._emit(Entry(self._step(), "label", {"about": about, "text": text}))

    def write_repeats(self) -> None:
        """Record the gaps that share an entry."""
        while self._unwritten:
            self._emit(self._unwritten.popitem()[1])

    def _is_new(self, subject: str, text: str) -> bool:
        new = (subject, text) not in self._said
        self._said.add((subject, text))
        return new
