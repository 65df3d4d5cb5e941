"""Real runs whose passes score outputs that a test has made."""

import torch
import torch.nn.functional as F

import nbmonitor


def scored(passes, path="run.h5", **options):
    """A run with an epoch of one step before each pass, given as the arguments of `observe`."""
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with nbmonitor.watch(model, optimizer, path, show=False, tensors=[], **options) as monitor:
        for epoch in monitor.epochs(len(passes)):
            loss = model(torch.ones(1)).square().sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            monitor.step(loss)
            with monitor.validation():
                monitor.observe(**passes[epoch])
    return nbmonitor.open_run(path)


def classified(skills, classes=4, examples=300):
    """A pass for each skill, over the same examples. The first has a wrong label."""
    random = torch.Generator().manual_seed(0)
    targets = torch.multinomial(torch.arange(1.0, classes + 1), examples, True, generator=random)
    looks = F.one_hot(targets, classes).double()
    looks[0] = 9 * looks[0].roll(1)
    metadata = [f"=scan {number}" for number in range(examples)]
    noises = torch.randn(len(skills), examples, classes, generator=random).double()
    outputs = [skill * looks + noise for skill, noise in zip(skills, noises, strict=True)]
    return [
        {"loss": F.cross_entropy(out, targets), "outputs": out, "targets": targets}
        | {"metadata": metadata}
        for out in outputs
    ]
