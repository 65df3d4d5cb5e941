"""Decides which steps are profiled."""

from nbmonitor.capture.profile import StepProfile
from nbmonitor.monitor.context import Context
from nbmonitor.records import Entry
from nbmonitor.schedule import is_due


class Profiling:
    """A profile runs from the end of one step to the end of the next."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._profile: StepProfile | None = None
        self.requested = False

    def request(self) -> None:
        """Profile the next step to begin."""
        self.requested = True
        self.open_step()

    def open_step(self) -> None:
        """Start if the next step is to be profiled and has not begun."""
        context = self._context
        position = context.position
        if is_due(context.options.every.profile, position.step + 1) and not self._profile:
            self.requested = True
        if (
            self.requested
            and not self._profile
            and position.phase == "train"
            and not position.begun
        ):
            try:
                with context.pace.apart():
                    self._profile = StepProfile()
                context.profiling, self.requested = True, False
            except Exception as error:
                self.requested = False
                context.problems.fault("the profile", error)

    def close_step(self) -> None:
        """Record the step's profile."""
        context = self._context
        profile, self._profile = self._profile, None
        context.profiling = False
        if profile is not None:
            with context.own_work("the profile"):
                context.ledger.emit(Entry(context.position.open_step, "profile", profile.finish()))

    def suspend(self) -> None:
        """Stop without a record; `open_step` starts again."""
        profile, self._profile = self._profile, None
        self._context.profiling = False
        if profile is not None:
            self.requested = True
            with self._context.own_work("the profile"):
                profile.cancel()
