"""Feeds whole arrays to a monitor as evaluation passes."""

import torch
from torch import nn

from nbmonitor import Evaluation
from tests.monitor.helpers import watch


def observe_all(monitor, outputs, targets, batch_size=32, name="validation", **by_example):
    with monitor.validation(name):
        for start in range(0, len(targets), batch_size):
            rows = slice(start, start + batch_size)
            given = {key: value[rows] for key, value in by_example.items()}
            monitor.observe(1.0, outputs=outputs[rows], targets=targets[rows], **given)


def evaluated(outputs, targets, *task, batch_size=32, mask=None, metadata=None, **options):
    """The run of one step and one pass."""
    given = {"mask": mask, "metadata": metadata}
    with watch(nn.Linear(1, 1), evaluation=Evaluation(*task, **options), tensors=()) as monitor:
        monitor.step(1.0)
        given = {key: value for key, value in given.items() if value is not None}
        observe_all(monitor, outputs, targets, batch_size, **given)
    return monitor.run


def classified(count, classes, seed=0, skill=1.5):
    """Logits in float64, and targets of which the later classes are rare."""
    generator = torch.Generator().manual_seed(seed)
    targets = (torch.rand(count, generator=generator) ** 2 * classes).long()
    logits = torch.randn(count, classes, generator=generator, dtype=torch.float64)
    return logits + skill * nn.functional.one_hot(targets, classes), targets


def entry_of(run):
    return run._reader.latest("evaluation").data
