"""A short way through `step(loss)`, for models so small that the general one would show."""

import time

from torch import Tensor

from nbmonitor.capture import devices
from nbmonitor.monitor.loops import Loops
from nbmonitor.monitor.recorder import Recorder
from nbmonitor.records import NO_EPOCH


class Express:
    """Does what `Recorder.observe` and `end_step` would, where most of that comes to nothing."""

    def __init__(self, recorder: Recorder, loops: Loops) -> None:
        self._recorder, self._loops = recorder, loops
        every = recorder.context.options.every
        scheduled = every.profile or every.learning_rate > 1 or every.system not in ("auto", 0)
        self._usable = not (scheduled or recorder.team or recorder.audience.hears_steps)

    def step(self, loss: object, began: float) -> bool:
        """End a step that has only this loss. False, with nothing done, if it needs more."""
        recorder = self._recorder
        position, stage, sampler = recorder.position, recorder.training, recorder.sampler
        step = position.step + 1
        if not (
            step < sampler.calm_until
            and type(loss) is Tensor
            and self._usable
            and recorder.running
            and recorder.stage is stage
            and stage.batch is None
            and self._loops.left_epoch_at is None
            and devices.on_host(loss)
        ) or (
            stage.tally.batches
            or stage.tally.counts
            or stage.pile.steps
            or stage.metadata
            or recorder.evidence.watching
            or recorder.profiling.requested
            or recorder.context.profiling
            or loss.ndim
            or type(value := loss.item()) is not float
        ):
            return False
        epoch = NO_EPOCH if position.epoch is None else position.epoch
        values = sampler.close_calm_step(step)
        recorder.ledger.add(
            (step, time.time(), epoch, values, [({"total": value}, None)], None, True)
        )
        position.step, position.begun = step, False
        if recorder.witness is not None:
            recorder.witness.note()
        pace, now = recorder.pace, time.perf_counter()
        pace.window_seconds += now - pace.mark
        pace.own_seconds += now - began
        pace.mark = now
        if now >= recorder.next_tick:
            recorder.tick()
        return True
