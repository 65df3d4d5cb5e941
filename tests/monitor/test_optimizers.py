"""Whichever optimizer really updates the weights is followed, and so is a loop without one."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nbmonitor
from nbmonitor import Every
from tests import reference
from tests.monitor.helpers import assert_no_hooks, batches, classifier, update, watch


def norm_of(parameters):
    return torch.cat([each.grad.double().flatten() for each in parameters]).norm().item()


class Lookahead:
    def __init__(self, base):
        self.base, self.param_groups, self.count = base, base.param_groups, 0
        self.slow = {each: each.detach().clone() for each in base.param_groups[0]["params"]}

    def step(self):
        self.base.step()
        self.count += 1
        for fast, slow in self.slow.items() if self.count % 2 == 0 else ():
            fast.data.copy_(slow.lerp_(fast.data, 0.5))


class Outer(torch.optim.Optimizer):
    def __init__(self, base):
        super().__init__(base.param_groups, {})
        self.base_optimizer = base

    def step(self):
        self.base_optimizer.step()


class Opaque:
    def __init__(self, base):
        self.step = lambda: base.step()


def rebuilt_each(steps):
    def stepper(model, first):
        optimizers = [first]

        def step(number):
            if number % steps == 0:
                optimizers[0] = torch.optim.SGD(model.parameters(), 1 / number)
            optimizers[0].step()
            return optimizers[0].param_groups[0]["lr"]

        return first, step

    return stepper


def wrapped_in(wrapper):
    def stepper(model, base):
        outer = wrapper(base)
        return outer, lambda _: outer.step() or 0.1

    return stepper


def taking_turns(model, first):
    optimizers = first, torch.optim.Adam(model.parameters(), 0.1)
    return first, lambda number: optimizers[number % 2].step() or 0.1


LOOPS = {
    "rebuilt": rebuilt_each(4),
    "rebuilt at every step": rebuilt_each(1),
    "lookahead": wrapped_in(Lookahead),
    "subclass around another": wrapped_in(Outer),
    "opaque": wrapped_in(Opaque),
    "turns": taking_turns,
}


@pytest.mark.parametrize("passed", [True, False])
@pytest.mark.parametrize("loop", LOOPS)
def test_rates_gradients_and_updates_are_the_real_ones(loop, passed):
    def train(watched):
        model, _ = classifier()
        optimizer, step = LOOPS[loop](model, torch.optim.SGD(model.parameters(), 0.1))
        given, truth = optimizer if passed else None, {}
        monitor = watch(model, given, every=Every(tensors=2)) if watched else None
        with monitor or contextlib.nullcontext():
            for number, (x, y) in enumerate(batches(8), 1):
                model.zero_grad()
                (loss := F.cross_entropy(model(x), y)).backward()
                before, norm = model[0].weight.detach().double(), norm_of(model.parameters())
                rate = step(number)
                truth[number] = rate, norm, model[0].weight.detach().double() - before
                if monitor:
                    monitor.step(loss)
        return model, monitor, truth

    (plain, _, _), (model, monitor, truth) = train(False), train(True)
    assert all(map(torch.equal, plain.parameters(), model.parameters()))
    run, sampled = monitor.run, [1, 2, 4, 6, 8]
    rates = run.to_pandas().filter(like="learning_rate/")
    assert rates.count(axis=1).loc[1:].tolist() == [1] * 8
    assert rates.sum(axis=1).loc[1:].tolist() == [rate for rate, _, _ in truth.values()]
    norms = run.series("gradient_norm/total").to_dict()
    assert norms == pytest.approx({step: truth[step][1] for step in sampled})
    assert run.stats("updates", "0.weight").index.tolist() == sampled
    reference.assert_recorded(run, "updates", "0.weight", {n: truth[n][2] for n in sampled})
    assert not run.gaps
    assert_no_hooks()


def test_a_replaced_optimizer_is_let_go_of():
    model, optimizer = classifier()
    gone = weakref.ref(optimizer)
    with watch(model, optimizer) as monitor:
        for step, (x, y) in enumerate(batches(12)):
            if step == 6:
                optimizer = torch.optim.Adam(model.parameters())
            monitor.step(update(model, optimizer, x, y)[0])
        gc.collect()
        assert gone() is None


@pytest.mark.parametrize("passed", ["both", "whole"])
def test_optimizers_that_share_layers_within_a_step(passed):
    model, _ = classifier()
    head, whole = (
        torch.optim.SGD(model[2].parameters(), 0.3),
        torch.optim.SGD(model.parameters(), 0.1),
    )
    given, changes, norms = {"head": head, "whole": whole} if passed == "both" else whole, {}, {}
    with watch(model, given, every=Every(tensors=1)) as monitor:
        for step, (x, y) in enumerate(batches(3), 1):
            before = model[2].weight.detach().double()
            update(model, head, x, y)
            update(model, whole, x, y)
            changes[step], norms[step] = (
                model[2].weight.detach().double() - before,
                norm_of(model.parameters()),
            )
            monitor.step(1.0)
    run, names = monitor.run, ("whole/0", "head/0") if passed == "both" else ("0", "SGD/0")
    assert run.series(f"learning_rate/{names[0]}").tolist() == [0.1] * 3
    assert set(run.series(f"learning_rate/{names[1]}")) == {0.3}
    reference.assert_recorded(run, "updates", "2.weight", changes)
    if passed == "both":
        assert run.series("gradient_norm/whole").to_dict() == pytest.approx(norms)


def test_the_norm_covers_parameters_outside_the_model():
    (model, _), scale, ((x, y),) = classifier(), nn.Parameter(torch.tensor(3.0)), batches(1)
    optimizer = torch.optim.SGD(parameters := [*model.parameters(), scale], 0.1)
    with watch(model, optimizer) as monitor:
        (F.cross_entropy(model(x), y) * scale).backward()
        optimizer.step()
        monitor.step(1.0)
    assert monitor.run.series("gradient_norm/total")[1] == pytest.approx(norm_of(parameters))


@pytest.mark.parametrize(
    ("settings", "key", "expected"),
    [
        ({"scheduled_lr": 0.0}, "scheduled_lr", [1, 2, 3]),
        ({"d": 1.0, "growth_rate": 2.0}, "d", [0.5, 1, 1.5]),
    ],
)
def test_the_rate_of_an_optimizer_that_adapts_it(settings, key, expected):
    class Adaptive(torch.optim.Optimizer):
        def step(self):
            self.param_groups[0][key] += 1

    model, _ = classifier()
    optimizer = Adaptive(model.parameters(), {"lr": 0.5, **settings})
    with watch(model, optimizer, tensors=(), silence="all") as monitor:
        for x, y in batches(3):
            monitor.step(update(model, optimizer, x, y)[0])
    assert monitor.run.series("learning_rate/0").tolist() == expected


@pytest.mark.parametrize("clear", ["zero", "drop"])
@pytest.mark.parametrize("scale", [None, 1024.0])
def test_without_an_optimizer_gradients_are_those_of_backward(clear, scale):
    (model, _), gradients = classifier(), {}
    scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1, enabled=bool(scale))
    with watch(model, scaler=scaler, every=Every(tensors=2)) as monitor:
        for step, (x, y) in enumerate(batches(4), 1):
            for part in (slice(2), slice(2, None)):
                scaler.scale(F.cross_entropy(model(x[part]), y[part])).backward()
            gradients[step] = model[0].weight.grad / (scale or 1)
            model.zero_grad(set_to_none=clear == "drop")
            monitor.step(1.0)
    del gradients[3]
    assert monitor.run.stats("gradients", "0.weight").index.tolist() == [1, 2, 4]
    reference.assert_recorded(monitor.run, "gradients", "0.weight", gradients)
    assert not any(each._post_accumulate_grad_hooks for each in model.parameters())


@pytest.mark.parametrize("other", ["no_grad", "inference", "with a graph", "autograd.grad"])
def test_activations_are_those_of_the_call_that_was_trained_on(other):
    (model, optimizer), ((x, y),) = classifier(), batches(1)
    mode = {"no_grad": torch.no_grad, "inference": torch.inference_mode}.get(other)
    with watch(model, optimizer) as monitor:
        for _ in range(20 if mode else 3):
            with (mode or contextlib.nullcontext)():
                action = model(state := torch.randn_like(x[:1], requires_grad=not mode))
            if other == "autograd.grad":
                torch.autograd.grad(action.sum(), state)
        logits = model(x)
        logits.retain_grad()
        F.cross_entropy(logits, y).backward()
        optimizer.step()
        monitor.step(1.0)
    run = monitor.run
    assert not [name for name in run.tensor_names("activations") if "#" in name]
    reference.assert_recorded(run, "activations", "2", {1: logits.detach()})
    reference.assert_recorded(run, "activation_gradients", "2", {1: logits.grad})


def test_a_discriminator_is_also_recorded_for_the_generators_loss():
    models = {"g": nn.Linear(2, 3), "d": nn.Linear(3, 1)}
    optimizers = {key: torch.optim.SGD(each.parameters(), 0.1) for key, each in models.items()}
    with watch(models, optimizers) as monitor:
        fake = models["g"](torch.randn(4, 2))
        (models["d"](fake.detach()) - models["d"](torch.randn(4, 3))).mean().backward()
        optimizers["d"].step()
        (-(verdict := models["d"](fake)).mean()).backward()
        optimizers["g"].step()
        monitor.step(1.0)
    reference.assert_recorded(monitor.run, "activations", "d#3", {1: verdict.detach()})


def test_validating_a_copy_in_eval_mode_raises_no_finding_where_hooks_cannot_tell():
    model, ((x, y),) = nn.Sequential(classifier()[0], nn.Dropout()), batches(1)
    ema, compiled = copy.deepcopy(model).eval(), torch.compile(model, backend="eager")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(compiled, optimizer) as monitor:
        monitor.step(update(compiled, optimizer, x, y)[0])
        with monitor.validation(), torch.no_grad():
            monitor.observe(F.cross_entropy(ema(x), y))
        monitor.step(update(compiled, optimizer, x, y)[0])
    assert not monitor.findings


def test_a_mixture_of_experts_is_described_a_few_times():
    class Models(nbmonitor.Listener):
        described = ()

        def on_record(self, event):
            if getattr(event.record, "topic", None) == "model":
                self.described += (event.record.data,)

    experts, listener = nn.ModuleList(nn.Linear(2, 2) for _ in range(40)), Models()
    with watch(experts, every=Every(tensors=1), listeners=[listener], silence="all") as monitor:
        for expert in experts:
            expert(torch.ones(2)).sum().backward()
            monitor.step(1.0)
    assert len(listener.described) <= 9
    assert [module["order"] for module in listener.described[-1]["modules"][1:]] == [*range(40)]


def test_beyond_sixteen_optimizers_there_is_a_gap_and_no_partial_norm():
    model = nn.ParameterList(torch.ones(1) for _ in range(20))
    optimizers = [torch.optim.SGD([each], 0.1) for each in model]
    with watch(model) as monitor:
        sum(model).backward()
        for optimizer in optimizers:
            optimizer.step()
        monitor.step(1.0)
    assert "gradient_norm/total" not in monitor.run.names
    assert "more than 16 optimizers" in monitor.run.gaps[0]["reason"]


@pytest.mark.parametrize("warmup_init", [False, True])
def test_adafactors_rate_is_its_relative_step(warmup_init):
    adafactor = pytest.importorskip("transformers.optimization").Adafactor
    (model, _), rates = classifier(), []
    optimizer = adafactor(model.parameters(), scale_parameter=False, warmup_init=warmup_init)
    with watch(model, optimizer) as monitor:
        for x, y in batches(3):
            monitor.step(update(model, optimizer, x, y)[0])
            state = optimizer.state[model[0].weight]
            rates.append(optimizer._get_lr(optimizer.param_groups[0], state))
    assert monitor.run.series("learning_rate/0").tolist() == pytest.approx(rates)
