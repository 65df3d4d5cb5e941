import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import nbmonitor
from nbmonitor.diagnosis import Diagnosis
from nbmonitor.records import Clock, Entry, Points, Scalars
from nbmonitor.schema import logged_series, to_entry

# A fixed schedule, since "auto" samples less on a busy machine.
EVERY = nbmonitor.Every(tensors=10)


def batch(size=32):
    inputs = torch.randn(size, 8)
    return inputs, inputs[:, :3].argmax(1)


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), *(middle or [nn.ReLU()]), nn.Linear(16, 3))


def watch(model, optimizer, path="run.h5", **options):
    return nbmonitor.watch(model, optimizer, path, **{"every": EVERY, "show": False} | options)


def usual_loss(model, step):
    inputs, targets = batch()
    return F.cross_entropy(model(inputs), targets)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def never_zero(optimizer, loss):
    loss.backward()
    optimizer.step()


def findings_of(model, steps=12, *, loss=usual_loss, update=update, optimizer=None, **options):
    """Train, and return the findings in the file."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.2)
    with watch(model, optimizer, **options) as monitor:
        for step in range(1, steps + 1):
            value = loss(model, step)
            update(optimizer, value)
            monitor.step(value, metadata={"file": f"{step}.png"})
    assert monitor.findings == monitor.run.findings
    return monitor.findings


def kinds(findings):
    return [(finding.rule, finding.severity) for finding in findings]


def diagnose(records, earlier=()):
    found = []
    diagnosis = Diagnosis(found.append, earlier)
    for record in records:
        diagnosis.add(record)
    return found


def series_records(series, cut=100, first=0, session=None):
    """What a monitor delivers for series given as arrays over the steps; None is no point."""
    length = len(next(iter(series.values())))
    yield Entry(first, "session", session or {})
    yield Entry(0, "series", to_entry(map(logged_series, series)))
    for start in range(0, length, cut):
        steps = np.arange(start, min(start + cut, length)) + first + 1
        yield Clock(steps, steps.astype(float), steps * 0)
        points = {}
        for name, values in series.items():
            part = np.asarray(values[start : start + cut])
            kept = np.not_equal(part, None) if part.dtype == object else slice(None)
            if len(steps[kept]):
                points[name] = Points(steps[kept], part[kept].astype(float))
        yield Scalars(points)
        yield Entry(int(steps[-1]), "progress", {})
    yield Entry(first + length, "status", {"status": "finished"})
