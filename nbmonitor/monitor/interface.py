"""`watch` and `Monitor`: what a training loop calls."""

from __future__ import annotations

import contextlib
import numbers
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, SupportsFloat, TypeVar

from nbmonitor.capture.ranks import Ranks
from nbmonitor.errors import warn
from nbmonitor.monitor import lifetime
from nbmonitor.monitor.ledger import ValuesRow
from nbmonitor.monitor.loops import Loop, Pass
from nbmonitor.monitor.opening import open_run_for
from nbmonitor.monitor.options import Options, read_options
from nbmonitor.monitor.recorder import Recorder
from nbmonitor.monitor.series import check_pass_name
from nbmonitor.monitor.session import Session
from nbmonitor.records import Finding
from nbmonitor.redaction import without_home
from nbmonitor.run import Run, open_run
from nbmonitor.schema import KINDS, Kind

if TYPE_CHECKING:
    from torch import nn
    from torch.amp.grad_scaler import GradScaler
    from torch.optim import Optimizer

    from nbmonitor.capture.evaluation import Evaluation
    from nbmonitor.listener import Listener
    from nbmonitor.schedule import Every
    from nbmonitor.view.live import LiveView
    from nbmonitor.view.widget import Dashboard

T = TypeVar("T")
Loss = SupportsFloat | Mapping[str, SupportsFloat]


def watch(
    model: nn.Module | Mapping[str, nn.Module],
    optimizer: Optimizer | Mapping[str, Optimizer] | None = None,
    path: str | os.PathLike[str] | None = None,
    *,
    mode: str = "auto",
    resume: Mapping[str, Any] | int | None = None,
    every: Every | None = None,
    tensors: Iterable[str] = KINDS,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] = (),
    bins: int = 64,
    update_ratio: Literal["mean_magnitude", "l2"] = "mean_magnitude",
    evaluation: Evaluation | Mapping[str, Evaluation] | None = None,
    scaler: GradScaler | None = None,
    config: Any = None,
    listeners: Iterable[Listener] = (),
    silence: str | Iterable[str] = (),
    distributed: bool = True,
    show: bool | None = None,
) -> Monitor:
    """Start recording a model's training. Call `step` on the result after each update.

    Args:
        model: A module, or a dict of them whose keys prefix the tensor names.
        optimizer: An optimizer, or a dict of them.
        path: The run's file; by default a new one under `runs/`.
        mode: What to do if the file exists. "auto" continues it if the model has the weights that
            it ended with, adds the passes of its model with other weights, and otherwise renames
            it. Or "create", "append", "create_or_append" or "create_append_nocheck".
        resume: A `Monitor.state_dict()`, or the last step to keep.
        every: How often each thing is recorded.
        tensors: Which of "parameters", "gradients", "updates", "activations" and
            "activation_gradients" to record.
        include: Globs of the tensor names to record; by default all.
        exclude: Globs of the tensor names to leave out.
        bins: Histogram bins; 0 keeps the statistics only.
        update_ratio: Which size of an update is divided by the parameter's.
        evaluation: How outputs and targets are scored, or a dict of that by output name.
        scaler: The `GradScaler`, if there is one.
        config: Hyperparameters: a dict, a dataclass or a `Namespace`.
        listeners: `Listener`s of your own.
        silence: The rules whose findings you do not want, or "all".
        distributed: In a process group every rank calls `watch`; False watches this rank alone.
        show: False shows nothing. By default, the dashboard in a notebook and a progress bar
            elsewhere.
    """
    return Monitor(read_options(**locals()))


class Monitor:
    """Records one run. Get one from `watch`; `with` closes it, and so does exit."""

    def __init__(self, options: Options) -> None:
        lifetime.close_superseded(options.network, options.destination.path)
        ranks = Ranks(options.distributed)
        try:
            writer, start = open_run_for(options, ranks)
        except BaseException:
            ranks.leave()
            raise
        recorder = Recorder(options, ranks, writer, start)
        # Outlasts the session: a writer whose disk is full goes on trying after `close`.
        self._writer, self._start, self._link = writer, start, options.destination.link
        self._position, self._findings = recorder.position, recorder.findings
        self._stopped = self._warned_closed = False
        self._next_epoch = 0
        self._session: Session | None = Session(recorder)
        lifetime.register(self._session, self)
        try:
            self._session.begin()
        except BaseException as error:
            self._close(error)
            raise

    def step(
        self,
        loss: Loss | None = None,
        *,
        outputs: Any = None,
        targets: Any = None,
        mask: Any = None,
        batch_size: SupportsFloat | None = None,
        metadata: Any = None,
    ) -> None:
        """`observe` a batch, if one is given, and end the step. Call it last in the loop body."""
        began, session = time.perf_counter(), self._session
        if sys.exc_info()[0] is not None and session is not None:
            session.recorder.scope.survive()
        bare = outputs is targets is mask is batch_size is metadata is None
        if bare and session is not None and session.express.step(loss, began):
            return
        recorder = self._recorder()
        if recorder is None:
            return
        if recorder.stage is not recorder.training:
            advice = "step() was called inside validation(). Call observe() there."
            recorder.problems.misuse("a step", ValueError(advice))
            recorder.observe(loss, outputs, targets, mask, batch_size, metadata)
            return
        no_batch = loss is outputs is targets is mask is batch_size is None
        if no_batch and recorder.training.tally.batches:
            recorder.intake.add_metadata(recorder.training, metadata)
        else:
            recorder.observe(loss, outputs, targets, mask, batch_size, metadata)
        recorder.end_step(began)

    def observe(
        self,
        loss: Loss | None = None,
        *,
        outputs: Any = None,
        targets: Any = None,
        mask: Any = None,
        batch_size: SupportsFloat | None = None,
        metadata: Any = None,
    ) -> None:
        """Add one batch to the current step, or to the open validation pass.

        Args:
            loss: The batch's mean loss: a number, a one-element tensor, or a dict of them by name.
            outputs: The model's logits or predictions, or a dict of them by head.
            targets: What they should have been.
            mask: Which targets count.
            batch_size: The batch's weight in averages. By default its number of examples.
            metadata: Anything that identifies the batch, for `run.batch_metadata(step)`.
        """
        if recorder := self._recorder():
            recorder.observe(loss, outputs, targets, mask, batch_size, metadata)
            recorder.sampler.layers.seal()

    def log(self, values: Mapping[str, SupportsFloat]) -> None:
        """Record scalars of your own: at the open step if a batch has begun, else at the last."""
        if recorder := self._recorder():
            stage, position = recorder.stage, recorder.position
            if stage is recorder.training:
                logged = recorder.intake.read_logged(values, "")
                recorder.ledger.add(ValuesRow(position.logging_step, logged))
            else:
                stage.logged.update(recorder.intake.read_logged(values, f"{stage.name}/"))

    def epochs(self, n: int | range) -> Loop[int]:
        """Run `n` more epochs, yielding their numbers, which continue from earlier ones."""
        if isinstance(n, bool) or not isinstance(n, numbers.Integral | range):
            raise TypeError(f"epochs takes a number of epochs or a range, not {n!r}.")
        if min((*n[:1], *n[-1:]) if isinstance(n, range) else (n,), default=0) < 0:
            raise ValueError(f"epochs takes no negative numbers, but got {n!r}.")

        def begin() -> Iterator[int]:
            session = self._session
            first = session.loops.next_epoch if session else self._next_epoch
            chosen = n if isinstance(n, range) else range(first, first + n)
            return session.loops.epochs(chosen) if session else iter(chosen)

        return Loop(begin, n if isinstance(n, range) else range(n))

    def batches(self, loader: Iterable[T]) -> Loop[T]:
        """Iterate over `loader` unchanged, and record progress and the time spent waiting."""
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise TypeError(f"batches takes a loader or another iterable, not {loader!r}.")
        return Loop(
            lambda: self._session.loops.batches(loader) if self._session else iter(loader), loader
        )

    def validation(
        self, name: str = "validation", all_ranks: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        """One evaluation pass, recorded as one point at the last finished step.

        It changes neither the model's mode nor grad mode. With `all_ranks`, every rank of a
        distributed job must run it, and the results are over all of them.
        """
        recorder = self._recorder()
        try:
            check_pass_name(name)
        except (TypeError, ValueError) as error:
            if recorder is not None:
                recorder.problems.misuse("a pass under its own name", error)
            name = f"pass {name}"
        return Pass(
            lambda: (
                self._session.loops.evaluation_pass(name, all_ranks)
                if self._session
                else contextlib.nullcontext()
            )
        )

    @property
    def should_stop(self) -> bool:
        """Whether a listener has asked to stop. `epochs` and `batches` look for themselves."""
        return self._session.recorder.should_stop if self._session else self._stopped

    def state_dict(self) -> dict[str, Any]:
        """Plain values to save in a checkpoint and pass to `watch(resume=...)`. It flushes."""
        if self._session and self._session.is_ours:
            recorder = self._session.recorder
            recorder.begin_run()
            recorder.note_weights()
            if not recorder.team:
                # So that the totals continue exactly.
                recorder.system.take()
        self.flush()
        return self._place()

    def profile_next_step(self) -> None:
        """Record the time and calls of each operator in the next step, for `run.profiles`."""
        if recorder := self._recorder():
            recorder.profiling.request()

    def flush(self) -> None:
        """Return once everything recorded so far is committed to the file."""
        if self._writer is not None:
            self._writer.insist()
        if self._session and self._session.is_ours:
            self._session.loops.finish_left_epoch()
            self._session.recorder.flush()
        elif self._writer is not None:
            self._writer.flush()

    def close(self) -> None:
        """End the run and remove every hook. Closing again does nothing.

        After an exception, as in a `finally` block, the run has failed or been interrupted.
        """
        if self._session is None:
            self.flush()
        else:
            self._close(lifetime.unseen_error(self._session, in_flight=True))

    @property
    def path(self) -> Path:
        """The run's file."""
        return (self._writer or self._start).path

    @property
    def run(self) -> Run:
        """The run as recorded so far."""
        self.flush()
        return open_run(self.path)

    @property
    def findings(self) -> list[Finding]:
        """What has been found wrong so far."""
        self.flush()
        return list(self._findings)

    def show(self) -> Dashboard:
        """The live dashboard, as a widget to display anywhere."""
        view = self._view()
        return view.show() if view else self.run.dashboard()

    def figure(self, *names: str) -> Any:
        """A bqplot figure of some series, which follows the training."""
        view = self._view()
        return view.figure(*names) if view else self.run.figure(*names)

    def histogram_figure(self, kind: Kind, name: str) -> Any:
        """A bqplot figure of a tensor's latest histogram, which follows the training."""
        view = self._view()
        return view.histogram_figure(kind, name) if view else self.run.histogram_figure(kind, name)

    def __enter__(self) -> Monitor:
        if self._session:
            self._session.recorder.in_block = True
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(error)

    def __repr__(self) -> str:
        state = "open" if self._session else "closed"
        return f"<Monitor of {without_home(self.path)!r}, {state}, at step {self._position.step}>"

    def _recorder(self) -> Recorder | None:
        session = self._session
        if session is None:
            if not self._warned_closed:
                self._warned_closed = True
                warn(
                    f"The monitor of {self.path} is closed, and records nothing. Call watch again."
                )
            return None
        if session.loops.left_epoch_at is not None:
            session.loops.finish_left_epoch()
        return session.recorder

    def _place(self) -> dict[str, Any]:
        run_id = (self._writer or self._start).run_id
        place = {"path": without_home(self.path), "run_id": run_id, "step": self._position.step}
        # A copy of the project may have a folder of its own where this one has a link.
        link = {} if self._link is None else {"link": without_home(self._link)}
        return place | link

    def _view(self) -> LiveView | None:
        if self._session:
            # A live view shows this session's steps, so they need a run of their own.
            self._session.recorder.begin_run()
        self.flush()
        return self._session.recorder.view if self._session else None

    def _close(self, error: BaseException | None) -> None:
        try:
            if self._session is not None:
                if self._writer is not None and self._session.recorder.running:
                    self._writer.insist()
                lifetime.close(self._session, error)
        except Exception as failure:
            if error is None:
                raise
            # The user's own exception matters more.
            warn(f"A listener failed while the monitor closed: {failure!r}.")

    def _release(self) -> None:
        if session := self._session:
            self._stopped, self._next_epoch = session.recorder.should_stop, session.loops.next_epoch
        self._session = None
