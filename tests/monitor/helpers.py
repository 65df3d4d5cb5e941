import gc

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.optim.optimizer import _global_optimizer_pre_hooks

import nbmonitor


def classifier(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 3))
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def batches(count, size=8, seed=1):
    generator = torch.Generator().manual_seed(seed)
    inputs = [torch.randn(size, 6, generator=generator) for _ in range(count)]
    return [(x, x[:, :3].argmax(1)) for x in inputs]


def update(model, optimizer, x, y):
    logits = model(x)
    loss = F.cross_entropy(logits, y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss, logits


def train(monitor, model, optimizer, count):
    losses = []
    for x, y in batches(count):
        loss, logits = update(model, optimizer, x, y)
        monitor.step(loss, outputs=logits, targets=y)
        losses.append(loss.item())
    return losses


def watch(model, optimizer=None, path="run.h5", **options):
    return nbmonitor.watch(model, optimizer, path, **{"show": False, **options})


def steps_of(run, kind, name):
    return run.stats(kind, name).index.tolist()


def assert_no_hooks(*optimizers):
    assert not module_hooks._global_forward_hooks
    assert not module_hooks._global_forward_pre_hooks
    assert not _global_optimizer_pre_hooks
    assert not [hook for hook in gc.callbacks if "nbmonitor" in repr(hook)]
    for optimizer in optimizers:
        assert not optimizer._optimizer_step_pre_hooks
        assert not optimizer._optimizer_step_post_hooks
