"""Which weights the run's steps had: whether to continue it, and whether a pass is of its curve."""

from nbmonitor.records import Entry
from nbmonitor.schema import restored_name
from nbmonitor.session.session import Session
from nbmonitor.torch_utils.models import WatchedModels
from nbmonitor.torch_utils.weights import WeightsSnapshot, fingerprint


class WeightsTracker:
    """There is a `snapshot`, to take after each step, where the weights at the end are in doubt."""

    def __init__(self, session: Session, models: WatchedModels) -> None:
        self._session, self._position, self._models = session, session.position, models
        self.snapshot: WeightsSnapshot | None = None
        self._by_step = dict(session.start.weights)
        self._remembered: tuple[int, str | None] = (-1, None)
        # Each pass's latest step and weights, where this session has run it.
        self._passes: dict[str | None, tuple[int, str | None] | None] = {
            info.phase: None for info in session.start.schema.values() if info.is_pass
        }
        # For each pass and step, the name that each set of restored weights has been given.
        self._restored: dict[tuple[str, int], dict[str, str]] = {}

    def follow(self) -> None:
        """Prepare for an end that nobody announces."""
        if self.snapshot is not None:
            self.snapshot.renew()
        elif self._session.writer is not None:
            self.snapshot = WeightsSnapshot(self._models)

    def record(self) -> None:
        """Record this step's weights, to know them again if they come back as the best."""
        if self._position.step not in self._by_step:
            self._record(self._fingerprint())

    def name_pass(self, name: str) -> str:
        """The pass's own name, unless it has a curve already and other weights have been loaded."""
        step, now = self._position.step, self._fingerprint()
        known = dict([self._remembered]) | self._by_step
        had_them = max((at for at, digest in known.items() if digest == now), default=step)
        went_back = any(at > had_them and digest for at, digest in known.items())
        # An earlier session may have run this pass at the step where this one starts.
        at_start = (step, known.get(step)) if step == self._session.start.step else (-1, None)
        last_step, last_weights = self._passes.get(name) or at_start
        repeated = last_step == step and last_weights not in (None, now)
        if now is not None and name in self._passes and (went_back or repeated):
            names = self._restored.setdefault((name, step), {})
            name = names.setdefault(now, restored_name(name, len(names) + 1))
            whose = f"the weights of step {had_them}" if went_back else "other weights"
            self._session.guard.label(name, f"at step {step}: {whose}")
        elif not went_back and step not in self._by_step:
            self._record(now)
        self._passes[name] = (step, now)
        return name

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

    def are_as_trained(self) -> bool:
        """Whether the weights are known to be those that the last step left."""
        return self.snapshot is not None and self.snapshot.are_unchanged()

    def _record(self, digest: str | None) -> None:
        if digest is not None and (step := self._position.step):
            self._by_step[step] = digest
            self._session.emit(Entry(step, "weights", {"fingerprint": digest}))

    def _fingerprint(self) -> str | None:
        if self._session.writer is not None:
            with self._session.guard("the weights' fingerprint"):
                return fingerprint(self._models)
        return None
