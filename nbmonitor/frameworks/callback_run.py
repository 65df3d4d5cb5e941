"""A callback's run, which outlasts the trainer's calls: each of them opens and closes a monitor."""

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from nbmonitor.errors import ModelMismatchError, NbmonitorError, unknown_name
from nbmonitor.frameworks.driver import FrameworkDriver
from nbmonitor.frameworks.label_search import Verdict
from nbmonitor.hosts import draws_widgets
from nbmonitor.listener import Listener, RecordEvent
from nbmonitor.metrics.evaluation import Evaluation, Task
from nbmonitor.monitor import Monitor, watch
from nbmonitor.monitor.options import Options, read_options
from nbmonitor.records import Entry, Finding, Topic
from nbmonitor.run import Run, open_run
from nbmonitor.session.destination import Destination
from nbmonitor.store.names import settled
from nbmonitor.store.projects import resumed_path
from nbmonitor.store.reader import RunReader
from nbmonitor.summary import SummaryWriter
from nbmonitor.summary.run_log import RunLog
from nbmonitor.view.progress import print_finding, print_line

_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(watch).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
}
# What training last said of the run, which a later evaluation does not change.
_TRAINING_TOPICS: tuple[Topic, ...] = ("model", "progress", "status")

# `Monitor.state_dict()` and "epoch_offset".
ResumePoint = Mapping[str, Any]


@dataclass(frozen=True)
class TrainerInfo:
    """What a trainer is about to work on."""

    model: nn.Module
    settings: dict[str, Any]
    rank: int
    ranks: int
    has_progress_bar: bool
    global_step: int
    # Where the trainer goes on from, as a rule by the checkpoint that it has loaded.
    resume_point: ResumePoint | None = None


class CallbackRun:
    """Checks the options at once, and opens the run when a trainer starts."""

    def __init__(self, path: str | os.PathLike[str] | None, options: Mapping[str, Any]) -> None:
        for name in options:
            if name not in _DEFAULTS:
                raise TypeError(f"MonitorCallback: {unknown_name('option', name, _DEFAULTS)}")
        # They are read more than once, which would use up an iterator.
        options = {k: tuple(v) if isinstance(v, Iterator) else v for k, v in options.items()}
        checked = read_options(nn.Module(), None, path, **{**_DEFAULTS, **options})
        self._options = {**options, "config": checked.config}
        self._destination = checked.destination
        self._has_own_path = checked.destination.path is not None
        # What a `SummaryWriter` of the trainer's writes through, during one of its calls.
        self._shared: RunLog | None = None
        self._driver: FrameworkDriver | None = None
        # The latest monitor, open or closed, and where it closed.
        self.monitor: Monitor | None = None
        self._last: ResumePoint | None = None
        self._epoch_offset = 0
        self._prints = self._alone = False
        # Which labels the loss uses, by phase. An evaluation after training can rely on them.
        self.verdicts: dict[str, Verdict] = {}

    @property
    def driver(self) -> FrameworkDriver | None:
        """The open monitor's driver."""
        return None if self._driver is None or self._driver.loop.closed else self._driver

    @property
    def task(self) -> Task | None:
        """The task, if the user has named one."""
        return getattr(self._options.get("evaluation"), "task", None)

    @property
    def run(self) -> Run:
        """The run as recorded so far, here or by the processes that the trainer started."""
        if monitor := self.monitor:
            return monitor.run
        if path := self._last["path"] if self._last else self._destination.path:
            return open_run(path)
        raise NbmonitorError(
            "This MonitorCallback has recorded nothing in this process. Train first; if the "
            "trainer starts its own processes, give the callback a path."
        )

    def share_with(self, writer: SummaryWriter) -> None:
        """The trainer's next call makes one run with this writer, by default in its folder."""
        if isinstance(log := writer.run_log, RunLog):
            self._shared = log
            log.wait_for_monitor()
            if not self._has_own_path:
                self._destination = dataclasses.replace(self._destination, path=log.path)

    def stop_sharing(self) -> None:
        """The trainer's call has ended, perhaps before any monitor was opened."""
        shared, self._shared = self._shared, None
        if shared is not None:
            shared.follow(shared.path)

    def begin_training(
        self, info: TrainerInfo, optimizers: Any, scaler: Any, first_epoch: int
    ) -> FrameworkDriver | None:
        """Open the run at the step that the trainer starts from. None on a rank left out."""
        self.end(None)
        if not self._takes_part(info):
            return None
        options, self.verdicts = self._read(info, optimizers, scaler), {}
        resume_point = info.resume_point if self._destination.resume is None else None
        destination = self._resumed(resume_point) if resume_point else self._fresh(info.global_step)
        self._prints = False
        if info.has_progress_bar and options.show is None and not draws_widgets():
            self._prints = info.rank == 0
            listeners = (*options.listeners, *[_FindingPrinter()] * self._prints)
            options = dataclasses.replace(options, show=False, listeners=listeners)
        driver = self._open(options, destination)
        self._epoch_offset = 0
        if resume_point:
            self._epoch_offset = resume_point.get("epoch_offset", 0)
        elif driver.position.step != info.global_step:
            self._epoch_offset = max(driver.session.start.last_epoch + 1 - first_epoch, 0)
        if ahead := driver.position.step - info.global_step:
            text = f"from step {driver.position.step + 1} on, the trainer's global_step is the step"
            driver.guard.label("loss", f"{text} {'-' if ahead > 0 else '+'} {abs(ahead)}")
        return driver

    def begin_evaluation(self, info: TrainerInfo) -> FrameworkDriver | None:
        """Open the run after its last step, to add passes. Nothing is superseded."""
        self.end(None)
        if not self._takes_part(info):
            return None
        options = dataclasses.replace(self._read(info, None, None), show=False)
        self._prints, driver = False, None
        if resume_point := self.resume_point() or info.resume_point:
            destination = dataclasses.replace(self._resumed(resume_point), resume=None)
            earlier = _training_entries(destination)
            # Another architecture's results belong in another run.
            with contextlib.suppress(ModelMismatchError):
                driver = self._open(options, destination)
        if driver is None:
            destination = self._fresh(info.global_step)
            earlier = _training_entries(destination)
            driver = self._open(options, destination)
        driver.only_evaluate(earlier if driver.session.start.continued else [])
        return driver

    def end(self, error: BaseException | None) -> None:
        """Close the monitor, if it is open."""
        # Unlike a closed monitor, the driver would keep the model alive.
        driver, self._last, self._driver = self.driver, self.resume_point(), None
        if driver is None:
            return
        driver.close(error)
        if self._prints:
            print_line(f"nbmonitor: {driver.monitor.path} ends at step {driver.position.step:,}")

    def resume_point(self) -> ResumePoint | None:
        """Plain values from which a checkpoint's run can be continued."""
        if self._driver is None:
            return self._last
        return {**self._driver.recorder.resume_point(), "epoch_offset": self._epoch_offset}

    def commit(self) -> None:
        """A checkpoint is being saved, so the file must hold its steps. Called on every rank."""
        if driver := self.driver:
            driver.sync_ranks("a checkpoint")
            driver.monitor.state_dict()

    def epoch_number(self, trainers: int) -> int:
        """The run's number for the trainer's epoch; they differ where a new trainer continues."""
        return trainers + self._epoch_offset

    def should_stop(self) -> bool:
        """Whether a listener has asked to stop, and every rank will."""
        if (driver := self.driver) is None or not driver.monitor.should_stop:
            return False
        if self._alone:
            reason = "with distributed=False the other ranks would not hear of it"
            driver.guard.unavailable("a listener's stop", reason, loudly=True)
        return not self._alone

    def can_score(
        self,
        outputs: Any,
        targets: Any,
        mask: Any = None,
        *,
        offered: bool = False,
        complete: Callable[[Evaluation], Evaluation] = lambda given: given,
    ) -> bool:
        """Whether these give metrics. The more the user did to get them, the louder a no is."""
        driver = self.driver
        if driver is None or not driver.can_score:
            return False
        error = driver.infer_task(outputs, targets, mask, complete)
        if error is not None and self._options.get("evaluation") is not None:
            driver.guard.bad_input("metrics", error)
        elif error is not None:
            reason = str(error).replace(" to watch", " to MonitorCallback").rstrip(".")
            driver.guard.unavailable("metrics", reason, loudly=offered)
        return error is None

    def __getstate__(self) -> dict[str, Any]:
        """A copy knows the run, but has no part in the open file."""
        dropped = dict.fromkeys(("_driver", "monitor", "_shared"))
        return {**vars(self), **dropped, "_last": self.resume_point()}

    def _takes_part(self, info: TrainerInfo) -> bool:
        self._alone = info.ranks > 1 and not self._options.get("distributed", True)
        return info.rank == 0 or not self._alone

    def _read(self, info: TrainerInfo, optimizers: Any, scaler: Any) -> Options:
        given = {**_DEFAULTS, **self._options}
        given["config"] = {**info.settings, **given["config"]}
        given["scaler"] = given["scaler"] or scaler
        # After a distributed fit, a trainer on one device may still find the process group.
        given["distributed"] = given["distributed"] and info.ranks > 1
        return read_options(info.model, optimizers, None, **given)

    def _open(self, options: Options, destination: Destination) -> FrameworkDriver:
        self._driver = FrameworkDriver(dataclasses.replace(options, destination=destination))
        self.monitor = self._driver.monitor
        if self._shared is not None and self._driver.session.writer is not None:
            self._shared.follow(self.monitor.path)
        # `resume` and "create" speak of the file as the callback first found it.
        path, mode = self._destination.path, self._destination.mode
        self._destination = Destination(
            path, "auto" if mode == "create" else mode, None, None, link=self._destination.link
        )
        return self._driver

    def _fresh(self, global_step: int) -> Destination:
        return dataclasses.replace(self._destination, first_step=global_step)

    def _resumed(self, resume_point: ResumePoint) -> Destination:
        """The point's run, or a new one that starts at its step if that is not at the path."""
        path, mode, run_id = self._destination.path, self._destination.mode, resume_point["run_id"]
        saved = None if path else settled(resume_point["path"])
        path = path or settled(resumed_path(resume_point))
        with contextlib.suppress(OSError, NbmonitorError):
            if RunReader(path if path.exists() else saved or path).run_id == run_id:
                mode = "append" if mode == "auto" else mode
                return Destination(path, mode, resume_point["step"], run_id, saved_path=saved)
        return self._fresh(resume_point["step"])


class _FindingPrinter(Listener):
    """Takes the place of our progress bar, where the trainer draws its own."""

    def on_record(self, event: RecordEvent) -> None:
        if isinstance(event.record, Finding):
            print_finding(event.record)


def _training_entries(destination: Destination) -> list[Entry]:
    if destination.path is not None:
        with contextlib.suppress(OSError, NbmonitorError):
            reader = RunReader(destination.path)
            return [entry for topic in _TRAINING_TOPICS if (entry := reader.latest(topic))]
    return []
