"""Trains one recipe under a monitor with the default settings."""

import math
import time

import torch
from torch import nn
from torch.nn import functional as F

import nbmonitor
from benchmarks.findings import tasks
from benchmarks.findings.networks import Network

_EPOCH_STEPS = 25
_OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "momentum": lambda parameters, lr: torch.optim.SGD(parameters, lr, momentum=0.9),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}
# The rate's factor, from the share of the run that is done.
_SCHEDULES = {
    "constant": lambda done: 1.0,
    "warm_up": lambda done: min(done / 0.4, 1.0),
    "slow_warm_up": lambda done: min(1e-5 ** (1 - done / 0.6), 1.0),
    "to_zero": lambda done: max(1 - done / 0.7, 0.0),
    "cosine": lambda done: min(done / 0.1, (1 + math.cos(math.pi * done)) / 2),
    "restarts": lambda done: (1 + math.cos(math.pi * (done * 3 % 1))) / 2,
    "growing": lambda done: 1e6 ** max(done - 0.3, 0.0),
}


def train(recipe, path, listeners=(), **options):
    """Train, and return the closed monitor."""
    torch.manual_seed(recipe.seed)
    task = tasks.load(recipe.task)
    if recipe.body == "gan":
        return _train_gan(recipe, task, path, listeners, options)
    model = Network(recipe, task)
    (inputs, targets), held_back = _split(recipe, task)
    if recipe.bfloat16:
        model.bfloat16()
    trained = model if recipe.optimizer_has_body else nn.ModuleList([model.hidden, model.output])
    optimizer = _OPTIMIZERS[recipe.optimizer](trained.parameters(), lr=recipe.rate)
    _train_unwatched(recipe, model, inputs, targets)
    # So large that the first steps overflow.
    scaler = torch.amp.GradScaler("cpu", 2.0**127, growth_interval=40, enabled=recipe.scaler)
    model.train(recipe.train_mode != "never")
    step = 0
    with nbmonitor.watch(
        model, optimizer, path, listeners=listeners, show=False, **options
    ) as monitor:
        for _ in monitor.epochs(recipe.steps // _EPOCH_STEPS):
            if recipe.train_mode == "always":
                model.train()
            for rows in monitor.batches(_loader(recipe, len(inputs))):
                step += 1
                factor = _SCHEDULES[recipe.schedule]((step - 1) / recipe.steps)
                optimizer.param_groups[0]["lr"] = recipe.rate * factor
                loss = _batch_loss(recipe, model, inputs[rows], targets[rows], step)
                if recipe.zero_grad != "never" and (step - 1) % recipe.accumulate == 0:
                    optimizer.zero_grad(set_to_none=recipe.zero_grad == "to_none")
                scaler.scale(loss / recipe.accumulate).backward()
                if recipe.calls_step and step % recipe.accumulate == 0:
                    if recipe.clip:
                        nn.utils.clip_grad_norm_(model.parameters(), recipe.clip)
                    scaler.step(optimizer)
                    scaler.update()
                monitor.step(loss.item() if recipe.loss_as_number else loss, metadata=f"b{step}")
            if recipe.eval_mode:
                model.eval()
            with monitor.validation(), torch.no_grad():
                monitor.observe(_batch_loss(recipe, model, *held_back, step=-1))
    return monitor


def _train_unwatched(recipe, model, inputs, targets):
    """What a checkpoint would hold: trained at ten times the rate."""
    optimizer = _OPTIMIZERS[recipe.optimizer](model.parameters(), lr=10 * recipe.rate)
    for _ in range(recipe.earlier_steps):
        rows = torch.randint(len(inputs), (recipe.batch,))
        optimizer.zero_grad()
        _batch_loss(recipe, model, inputs[rows], targets[rows], step=-1).backward()
        optimizer.step()


def _split(recipe, task):
    held = min(len(task.inputs) // 5, 32 if recipe.body == "pretrained" else 128)
    inputs, targets = task.inputs, task.targets
    if not task.classes:
        targets = targets * recipe.target_scale
    if recipe.bfloat16 and inputs.is_floating_point():
        inputs = inputs.bfloat16()
    known = targets[held:][: recipe.examples]
    wrong = torch.rand(len(known)) < recipe.wrong_labels
    known = torch.where(wrong, known[torch.randperm(len(known))], known)
    return (inputs[held:][: recipe.examples], known), (inputs[:held], targets[:held])


def _loader(recipe, examples):
    for _ in range(_EPOCH_STEPS):
        if recipe.loader_seconds:
            time.sleep(recipe.loader_seconds)
        yield torch.randint(examples, (recipe.batch,))


def _batch_loss(recipe, model, inputs, targets, step):
    accident = recipe.accident if step == recipe.accident_step else None
    if accident == "outlier" or (recipe.misaligned_labels and step > 0):
        targets = targets[torch.randperm(len(targets))]
    outputs = model(inputs, {"nan": math.nan, "outlier": 30.0}.get(accident, 1.0)).float()
    if not targets.is_floating_point():
        smoothing = 0.1 if recipe.loss == "smoothed" else 0.0
        loss = F.cross_entropy(outputs, targets, label_smoothing=smoothing)
    elif recipe.loss == "log":
        # A Gaussian likelihood with its variance profiled out: it soon turns negative.
        loss = F.mse_loss(outputs[:, 0], targets).log() / 2
    else:
        loss = F.mse_loss(outputs[:, 0], targets)
    if accident == "sqrt_of_zero":
        loss = loss + (outputs - outputs.detach()).square().sum().sqrt()
    if recipe.loss == "ascent":
        # The loss is reported as it is, and its gradient has the wrong sign.
        return 2 * loss.detach() - loss
    return loss - 5 if recipe.loss == "offset" else loss


def _train_gan(recipe, task, path, listeners, options):
    real, width = task.inputs.flatten(1).tanh(), recipe.width
    generator = nn.Sequential(
        *(nn.Linear(8, width), nn.BatchNorm1d(width), nn.ReLU()),
        *(nn.Linear(width, real.shape[1]), nn.Tanh()),
    )
    critic = nn.Sequential(nn.Linear(real.shape[1], width), nn.LeakyReLU(0.2), nn.Linear(width, 1))
    models = {"generator": generator, "critic": critic}
    optimizers = {
        key: torch.optim.Adam(model.parameters(), recipe.rate, betas=(0.5, 0.999))
        for key, model in models.items()
    }

    def update(key, loss):
        optimizers[key].zero_grad(set_to_none=recipe.zero_grad == "to_none")
        loss.backward()
        optimizers[key].step()
        return loss

    with nbmonitor.watch(
        models, optimizers, path, listeners=listeners, show=False, **options
    ) as monitor:
        for _ in range(recipe.steps):
            batch = real[torch.randint(len(real), (recipe.batch,))]
            fake = generator(torch.randn(recipe.batch, 8))
            telling = F.softplus(-critic(batch)) + F.softplus(critic(fake.detach()))
            losses = {"critic": update("critic", telling.mean())}
            losses["generator"] = update("generator", F.softplus(-critic(fake)).mean())
            monitor.step(losses)
    return monitor
