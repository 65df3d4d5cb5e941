"""Each tool, used as its documentation suggests. A tool yields (record a step, flush)."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from torch import Tensor

import nbmonitor
from benchmarks.overhead.models import Work

Calls = tuple[Callable[[int, Tensor], object], Callable[[], object]]
Tool = Iterator[Calls]


@contextlib.contextmanager
def nothing(work: Work, folder: Path, histograms: bool) -> Tool:
    """A control: what it seems to add is the method's error."""
    yield (lambda step, loss: None), (lambda: None)


@contextlib.contextmanager
def ours(work: Work, folder: Path, histograms: bool) -> Tool:
    kinds = ("parameters", "gradients") if histograms else ()
    every = nbmonitor.Every(tensors=1)
    with nbmonitor.watch(
        work.model, work.optimizer, folder / "run.h5", tensors=kinds, every=every, show=False
    ) as monitor:
        yield (lambda step, loss: monitor.step(loss)), monitor.flush


@contextlib.contextmanager
def tensorboard(work: Work, folder: Path, histograms: bool) -> Tool:
    from torch.utils.tensorboard import SummaryWriter

    def record(step: int, loss: Tensor) -> None:
        writer.add_scalar("loss", loss.item(), step)
        writer.add_scalar("lr", work.optimizer.param_groups[0]["lr"], step)
        for name, parameter in work.model.named_parameters() if histograms else ():
            writer.add_histogram(f"parameters/{name}", parameter, step)
            writer.add_histogram(f"gradients/{name}", parameter.grad, step)

    with SummaryWriter(folder) as writer:
        yield record, writer.flush


@contextlib.contextmanager
def weights_and_biases(work: Work, folder: Path, histograms: bool) -> Tool:
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        os.environ[name] = str(folder)
    import wandb

    def record(step: int, loss: Tensor) -> None:
        run.log({"loss": loss.item(), "lr": work.optimizer.param_groups[0]["lr"]})

    with wandb.init() as run:
        if histograms:
            run.watch(work.model, log="all", log_freq=1)
        # It has no flush, so what its service has left to do is not counted.
        yield record, (lambda: None)
    wandb.teardown()


TOOLS = {
    "nothing": nothing,
    "nbmonitor": ours,
    "TensorBoard": tensorboard,
    "W&B": weights_and_biases,
}
