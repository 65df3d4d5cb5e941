"""Decides which NaNs are worth a search for their origin, and samples the repeat that it takes."""

import contextlib
import copy
from collections import Counter
from collections.abc import Callable

from nbmonitor.checks.origin import OriginSearch, unknown
from nbmonitor.incidents import Origin
from nbmonitor.monitor.kept_steps import KeptSteps
from nbmonitor.monitor.options import Options
from nbmonitor.monitor.suspects import FoundNan, MicroBatch
from nbmonitor.records import TensorStats
from nbmonitor.stats.activations import ActivationSample, ModuleTrace

_AT_ONCE, _FIRST_GAP = 3, 20
_TOO_LATE = "the weights had been updated before it showed, so the step cannot run again"


class Allowance:
    """The first few times of each kind are free. After them, the wait doubles each time."""

    def __init__(self) -> None:
        self._counts, self._next_steps = Counter[object](), Counter[object]()

    def take(self, kind: object, step: int) -> bool:
        """Whether there is one more at this step."""
        if step < self._next_steps[kind]:
            return False
        self._counts[kind] += 1
        if (over := self._counts[kind] - _AT_ONCE) >= 0:
            self._next_steps[kind] = step + (_FIRST_GAP << over)
        return True


class NanFinder:
    """`trace` gives what has been seen of the modules. Only the rank that `writes` samples."""

    def __init__(
        self, options: Options, kept: KeptSteps, trace: Callable[[], ModuleTrace], *, writes: bool
    ) -> None:
        self._options, self._models, self._kept, self._trace = options, options.models, kept, trace
        kinds = options.kinds & {"activations", "activation_gradients"}
        self._kinds = kinds if writes and options.every.tensors else frozenset()
        self._samples: list[ActivationSample] = []

    def find(self, batch: MicroBatch, step: int, *, loss_is_finite: bool) -> FoundNan:
        """If the loss is finite, the gradients are not."""
        if batch.is_stale:
            return FoundNan(batch, unknown(_TOO_LATE), loss_is_finite, None, [])
        search = OriginSearch(
            self._models, batch.calls, self._new_sample, is_complete=batch.is_complete
        )
        try:
            origin = search.run(loss_is_finite=loss_is_finite)
            is_shown = self._samples and origin["where"] != "unknown"
            records = self._samples[-1].finish(step, 1.0) if is_shown else []
        finally:
            while self._samples:
                self._samples.pop().discard()
        weights = self._kept.copy_weights(self._models, "non_finite", are_updated=False)
        return FoundNan(
            batch, _first_bad(origin, records) | origin, loss_is_finite, weights, records
        )

    def _new_sample(self) -> ActivationSample:
        options, trace = self._options, copy.deepcopy(self._trace())
        parts = self._kinds, options.bins, self._models.selects, trace, contextlib.nullcontext
        self._samples.append(ActivationSample(*parts, is_exact=options.every.tensors != "auto"))
        return self._samples[-1]


def _first_bad(origin: Origin, records: list[TensorStats]) -> Origin:
    """The sampled tensor in which it shows first."""
    is_backward = origin["where"] == "backward"
    for record in records:
        if record.kind == ("activation_gradients" if is_backward else "activations"):
            counts = record.column("non_finite")
            bad = [name for name, count in zip(record.names, counts, strict=True) if count]
            own = [name for name in bad if name.split("#")[0].split(":")[0] == origin.get("name")]
            if bad and origin["where"] != "loss":
                is_own = own and origin["where"] == "forward"
                return {"kind": record.kind, "tensor": own[0] if is_own else bad[-is_backward]}
    return {}
