"""Training loops as people write them. Each runs once unwatched, noting the truth, once watched."""

import contextlib
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from tests.monitor.helpers import batches

STEPS = 4


def mlp():
    return nn.Sequential(
        nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(True), nn.Dropout(0.2), nn.Linear(12, 3)
    )


def loop(trial, model, optimizer, loss_of=None, data=None, each_step=lambda step: None):
    for step, (x, y) in enumerate(data or batches(STEPS), 1):
        each_step(step)
        loss = loss_of(x, y) if loss_of else F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        with trial.update(optimizer):
            optimizer.step()
        trial.step(loss)


def simple(trial, model, make_optimizer=torch.optim.AdamW, **options):
    optimizer = make_optimizer(model.parameters(), lr=0.01)
    trial.watch(model, optimizer)
    loop(trial, model, optimizer, **options)


def plain(trial):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True, foreach=True)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    data = torch.utils.data.TensorDataset(*batches(1, size=32)[0])
    trial.watch(model, optimizer)
    for x, y in trial.batches(torch.utils.data.DataLoader(data, 8, shuffle=True)):
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        with trial.update(optimizer):
            optimizer.step()
        scheduler.step()
        trial.step(loss)


def accumulation_with_clipping(trial):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    trial.watch(model, optimizer)
    for index, (x, y) in enumerate(batches(3 * STEPS), 1):
        loss = F.cross_entropy(model(x), y)
        (loss / 3).backward()
        trial.observe(loss)
        if index % 3 == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            with trial.update(optimizer):
                optimizer.step()
            optimizer.zero_grad()
            trial.step()


def step_for_each_micro_batch(trial):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    trial.watch(model, optimizer)
    for index, (x, y) in enumerate(batches(3 * STEPS), 1):
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        if index % 3 == 0:
            with trial.update(optimizer):
                optimizer.step()
            optimizer.zero_grad()
        trial.step(loss)


def bf16_autocast(trial):
    model = mlp()
    forward = torch.autocast("cpu", torch.bfloat16)(lambda x, y: F.cross_entropy(model(x), y))
    simple(trial, model, loss_of=forward)


def bf16_weights(trial):
    model = mlp().bfloat16()
    simple(trial, model, data=[(x.bfloat16(), y) for x, y in batches(STEPS)])


def grad_scaler(trial, fused, passed=True):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu")
    trial.watch(model, optimizer, scaler=scaler if passed else None)
    for step, (x, y) in enumerate(batches(STEPS), 1):
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        trial.expect("amp/loss_scale", scaler.get_scale())
        trial.expect("amp/skipped", step == 2)
        if step == 2:
            model[0].weight.grad[0, 0] = torch.inf
        with contextlib.nullcontext() if step == 2 else trial.update(optimizer, scaler.get_scale()):
            scaler.step(optimizer)
        scaler.update()
        trial.step(loss)


def checkpointing(trial, reentrant):
    model = mlp()

    def loss_of(x, y):
        hidden = checkpoint(model[1:4], model[0](x), use_reentrant=reentrant)
        return F.cross_entropy(model[4](hidden), y)

    simple(trial, model, loss_of=loss_of)


def lbfgs(trial):
    model = mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)
    trial.watch(model, optimizer)
    for step, (x, y) in enumerate(batches(STEPS)):
        with trial.update(optimizer, gradients_later=True) as gradients_ready:

            def closure(x=x, y=y, gradients_ready=gradients_ready):
                optimizer.zero_grad()
                loss = F.cross_entropy(model(x), y)
                loss.backward()
                gradients_ready()
                return loss

            loss = optimizer.step(closure) if step % 2 else optimizer.step(closure=closure)
        trial.step(loss)


def optimizer_subclass(trial):
    class Decaying(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.mul_(0.9)
            super().step()
            for parameter in self.param_groups[0]["params"]:
                parameter.add_(0.01)

    # Only a class that has had an instance fires hooks from its own step.
    torch.optim.SGD([nn.Parameter(torch.ones(1))])
    simple(trial, mlp(), Decaying)


def gan(trial):
    models = {"G": nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 6)), "D": mlp()}
    nn.utils.parametrizations.spectral_norm(models["D"][0])
    optimizers = {key: torch.optim.Adam(model.parameters()) for key, model in models.items()}
    trial.watch(models, optimizers)
    for real, _ in batches(STEPS):
        fake = models["G"](torch.randn(8, 2))
        critic = (
            F.softplus(-models["D"](real)).mean() + F.softplus(models["D"](fake.detach())).mean()
        )
        optimizers["D"].zero_grad()
        critic.backward()
        with trial.update(optimizers["D"]):
            optimizers["D"].step()
        forger = F.softplus(-models["D"](fake)).mean()
        optimizers["G"].zero_grad()
        forger.backward()
        with trial.update(optimizers["G"]):
            optimizers["G"].step()
        trial.step({"critic": critic, "forger": forger})


def compiled(trial, how):
    torch.compiler.reset()

    def backend(graph, inputs):
        trial.graphs.append(len(graph.graph.nodes))
        return graph.forward

    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    if how == "before":
        forward = torch.compile(model, backend=backend)
    trial.watch(forward if how == "before" else model, optimizer)
    if how == "after":
        forward = torch.compile(model, backend=backend)
    elif how == "function":
        forward = torch.compile(lambda x: model(x) * 2, backend=backend)
    elif how == "optimizer":
        forward, optimizer.step = model, torch.compile(optimizer.step, backend="eager")
    loop(trial, model, optimizer, lambda x, y: F.cross_entropy(forward(x), y))


def torchscript(trial):
    simple(trial, torch.jit.script(mlp()))


class TiedTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.encoder(self.embed(tokens))).transpose(1, 2)


def tokens():
    return [(torch.randint(11, (4, 5)), torch.randint(11, (4, 5))) for _ in range(STEPS)]


def tied_transformer(trial):
    model = TiedTransformer()

    def loss_of(x, y):
        # The teacher's pass takes the fast path, which any hook on a module would turn off.
        with torch.no_grad():
            teacher = model.eval()(x)
        student = model.train()(x)
        return F.cross_entropy(student, y) + F.mse_loss(student, teacher)

    simple(trial, model, loss_of=loss_of, data=tokens())


class PackedLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 5, batch_first=True)
        self.out = nn.Linear(5, 3)

    def forward(self, x):
        packed = pack_padded_sequence(x.view(8, 2, 3), [2] * 5 + [1] * 3, batch_first=True)
        _, (hidden, _) = self.lstm(packed)
        return self.out(hidden[-1])


def packed_lstm(trial):
    simple(trial, PackedLstm())


def sparse_embedding(trial):
    model = nn.Embedding(30, 11, sparse=True)

    def loss_of(x, y):
        return F.cross_entropy(model(x).transpose(1, 2), y)

    simple(trial, model, torch.optim.SparseAdam, loss_of=loss_of, data=tokens())


def lazy_and_unfrozen(trial):
    model = nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.LazyLinear(3))
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD(model[2].parameters(), lr=0.1)
    trial.watch(model, optimizer)

    def unfreeze(step):
        if step == 3:
            model[0].requires_grad_(True)
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})

    loop(trial, model, optimizer, each_step=unfreeze)


def complex_weights(trial):
    model = nn.Linear(6, 3, dtype=torch.complex64)
    simple(trial, model, loss_of=lambda x, y: F.cross_entropy(model(x.cfloat()).abs(), y))


SCENARIOS = {
    **{
        scenario.__name__: scenario
        for scenario in (
            *(plain, accumulation_with_clipping, step_for_each_micro_batch, bf16_autocast),
            *(bf16_weights, lbfgs, optimizer_subclass, gan, torchscript, tied_transformer),
            *(packed_lstm, sparse_embedding, lazy_and_unfrozen, complex_weights),
        )
    },
    "scaler": partial(grad_scaler, fused=False),
    "scaler_fused": partial(grad_scaler, fused=True),
    "scaler_not_passed": partial(grad_scaler, fused=False, passed=False),
    "scaler_fused_not_passed": partial(grad_scaler, fused=True, passed=False),
    "checkpoint": partial(checkpointing, reentrant=False),
    "checkpoint_reentrant": partial(checkpointing, reentrant=True),
    **{
        f"compiled_{how}": partial(compiled, how=how)
        for how in ("before", "after", "function", "optimizer")
    },
}
