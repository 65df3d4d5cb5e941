"""Which weights the run's steps had, by which a later `watch` knows whether to continue it."""

from nbmonitor.records import Entry
from nbmonitor.session.session import Session
from nbmonitor.torch_utils.models import WatchedModels
from nbmonitor.torch_utils.weights import WeightsSnapshot, fingerprint


class WeightsTracker:
    """There is a `snapshot`, to take after each step, only where nothing will announce the end."""

    def __init__(self, session: Session, models: WatchedModels) -> None:
        self._session, self._position, self._models = session, session.position, models
        self.snapshot: WeightsSnapshot | None = None
        self._recorded_step = session.position.step
        self._remembered: tuple[int, str | None] = (-1, None)

    def follow(self) -> None:
        """Prepare for an end that nobody announces."""
        if self.snapshot is not None:
            self.snapshot.renew()
        elif self._session.writer is not None:
            self.snapshot = WeightsSnapshot(self._models)

    def record(self) -> None:
        """Record this step's weights, to know them again if they come back as the best."""
        if (step := self._position.step) > self._recorded_step:
            self._recorded_step = step
            self._session.emit(Entry(step, "weights", {"fingerprint": self._fingerprint()}))

    def remember(self) -> str | None:
        """The fingerprint of the weights as they are now, which are those of the last step."""
        self._remembered = (self._position.step, self._fingerprint())
        return self._remembered[1]

    def last(self, *, updated: bool) -> str | None:
        """That of the weights that the last step left, if they can still be had."""
        if self._remembered[0] == self._position.step:
            return self._remembered[1]
        with self._session.guard("the weights' fingerprint"):
            if updated or (self.snapshot and self.snapshot.are_unchanged()):
                return self._fingerprint()
        return None

    def _fingerprint(self) -> str | None:
        if self._session.writer is not None:
            with self._session.guard("the weights' fingerprint"):
                return fingerprint(self._models)
        return None
