"""NaNs and spikes are planted at a step that no schedule samples, and found where they began."""

import collections
import contextlib
import copy
import math
import pickle
import random
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.checkpoint import checkpoint

import nbmonitor
from nbmonitor.torch_utils import devices
from tests.frameworks.helpers import assert_identical, outcome
from tests.monitor.helpers import assert_no_hooks, batches, classifier, watch
from tests.monitor.planted import (
    STEP,
    SUBJECTS,
    Branches,
    assert_origin,
    batch_of,
    loss_with,
    ruin_at,
)


def train(net, fault, *, watched=True, micro_batches=1, autocast=False, call=None, stop=None):
    optimizer, call = torch.optim.AdamW(net.parameters(), 1e-3), net if call is None else call
    if fault == "update":
        ruin_at(STEP, optimizer, net.right.weight)
    with watch(net, optimizer) if watched else contextlib.nullcontext() as monitor:
        for step in range(1, STEP + 4):
            for index in range(micro_batches):
                is_due = (step, index) == (STEP, micro_batches // 2)
                with torch.autocast("cpu", enabled=autocast):
                    batch = batch_of(step, index)
                    loss = loss_with(fault if is_due else None, net, call, *batch)
                if is_due and stop == "before backward":
                    return monitor
                loss.backward()
                if is_due and stop == "before the update":
                    return monitor
                if monitor:
                    monitor.observe(loss, metadata={"batch": [step, index]})
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if monitor:
                monitor.step()
            if step == STEP and stop == "after the step":
                break
    return monitor


def train_simply(model, inputs_at, loss_of=lambda outputs: outputs.square().mean(), **options):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with watch(model, optimizer, **options) as monitor:
        for step in range(1, STEP + 2):
            optimizer.zero_grad()
            args, kwargs = inputs_at(step == STEP, batch_of(step)[0])
            loss = loss_of(model(*args, **kwargs))
            loss.backward()
            optimizer.step()
            monitor.step(loss)
    return monitor


def spoilt(x, row=3):
    return x.index_fill(0, torch.tensor(row), math.nan)


@pytest.mark.parametrize("fault", SUBJECTS)
@pytest.mark.parametrize(("micro_batches", "autocast"), [(1, False), (3, False), (2, True)])
def test_each_origin_is_named(fault, micro_batches, autocast):
    monitor = train(Branches(), fault, micro_batches=micro_batches, autocast=autocast)
    incident = assert_origin(monitor.run, fault)
    if fault != "update":
        index = micro_batches // 2
        assert (incident.micro_batch, incident.metadata) == (index, {"batch": [STEP, index]})
    if fault == "input":
        assert (incident.evidence["argument"], incident.evidence["example"]) == ("0", 5)
    assert monitor.run.gaps == []


@pytest.mark.parametrize(
    ("fault", "stop"),
    [
        *((fault, "after the step") for fault in SUBJECTS),
        *((fault, "before the update") for fault in SUBJECTS if fault != "update"),
        ("input", "before backward"),
        ("forward", "before backward"),
    ],
)
def test_a_loop_that_breaks_at_once(fault, stop):
    assert_origin(train(Branches(), fault, stop=stop).run, fault)


@pytest.mark.parametrize("fault", ["input", "forward", "loss"])
def test_a_loop_that_skips_backward_for_a_bad_loss(fault):
    net = Branches()
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    with watch(net, optimizer) as monitor:
        for step in range(1, STEP + 4):
            loss = loss_with(fault if step == STEP else None, net, net, *batch_of(step))
            if loss.isfinite():
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            monitor.step(loss)
    assert_origin(monitor.run, fault)


@pytest.mark.parametrize("fault", ["input", "forward", "backward"])
def test_finding_out_changes_nothing(fault):
    results = []
    for watched in (False, True):
        net, calls = Branches(), collections.Counter()
        generator = torch.Generator().manual_seed(0)
        random.seed(0)
        np.random.seed(0)

        def noisy(x, generator=generator, forward=net.right.forward):
            noise = torch.randn(8, generator=generator) + random.random() + np.random.rand()
            return forward(x + 1e-3 * noise)

        def count(name, calls=calls):
            return lambda *_: calls.update([name])

        net.right.forward = noisy
        net.left.register_forward_hook(count("forward"))
        net.head.register_full_backward_hook(count("backward"))
        net.head.weight.register_hook(count("gradient"))
        with register_module_forward_hook(count("global")):
            monitor = train(net, fault, watched=watched, stop="before the update")
        gradients = {f"{name}.grad": each.grad for name, each in net.named_parameters()}
        tensors = outcome(net) | gradients | {"generator": generator.get_state()}
        bits = {name: each.reshape(-1).view(torch.uint8) for name, each in tensors.items()}
        results.append((bits, calls, random.random(), np.random.rand()))
    assert_identical(results[0][0], results[1][0])
    assert results[0][1:] == results[1][1:]
    assert_origin(monitor.run, fault)
    assert_no_hooks()


@pytest.mark.parametrize("fault", ["input", "forward", "backward", "loss"])
@pytest.mark.parametrize("way", ["compiled", "compiled in place", "checkpoint", "reentrant"])
def test_under_torch_compile_and_checkpoints(fault, way):
    net = call = Branches()
    if way == "compiled":
        call = torch.compile(net, backend="aot_eager")
    elif way == "compiled in place":
        net.compile(backend="eager")
    else:
        forward = net.left.forward
        net.left.forward = lambda x: checkpoint(forward, x, use_reentrant=way == "reentrant")
    try:
        assert_origin(train(net, fault, call=call).run, fault)
    finally:
        torch.compiler.reset()


@pytest.mark.parametrize("fault", ["input", "forward", "backward", "loss", "loss_backward"])
def test_where_the_loop_calls_the_parts_itself(fault):
    net = Branches()
    assert_origin(train(net, fault, call=net.forward).run, fault)


def test_a_keyword_argument_is_named():
    def inputs_at(is_due, x):
        return (x,), {"shift": spoilt(x, 6) if is_due else x}

    [incident] = train_simply(Branches(), inputs_at).incidents
    assert (incident.subject, incident.evidence["argument"]) == ("input", "shift")
    assert (incident.evidence["example"], incident.evidence["examples"]) == (6, 1)


class Masked(nn.Module):
    """It has NaNs that it means to have: missing inputs, and a mask's minus infinity."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.softmax, self.last = nn.Linear(6, 6), nn.Softmax(1), nn.Linear(6, 1)

    def forward(self, x, mask):
        return self.last(self.softmax(self.first(x.nan_to_num()) + mask))


def test_nans_that_the_model_masks_are_not_blamed():
    def inputs_at(is_due, x):
        mask = torch.zeros(8, 6).index_fill(1, torch.arange(6 if is_due else 2), -math.inf)
        return (spoilt(x), mask), {}

    [incident] = train_simply(Masked(), inputs_at).incidents
    assert (incident.step, incident.subject) == (STEP, "softmax")


def test_a_module_that_counts_its_calls_runs_again_as_it_did():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            return x / (self.calls != STEP)

    model = nn.Sequential(nn.Linear(6, 6), Counting(), nn.Linear(6, 1))
    [incident] = train_simply(model, lambda _, x: ((x,), {})).incidents
    assert (incident.step, incident.subject, model[1].calls) == (STEP, "1", STEP + 1)


def test_a_model_that_writes_outside_itself_is_not_run_again():
    seen = torch.zeros(())

    class Writing(nn.Linear):
        def forward(self, x):
            seen.add_(1)
            return super().forward(x)

    monitor = train_simply(Writing(6, 1), lambda is_due, x: ((spoilt(x) if is_due else x,), {}))
    [finding] = [each for each in monitor.findings if each.rule == "non_finite"]
    assert (finding.step, finding.subject, seen) == (STEP, None, STEP + 1)
    assert "cannot safely run again" in finding.message


def test_a_nan_that_does_not_come_again_has_no_origin():
    model, _ = classifier()
    faults = []
    model[1].register_forward_hook(lambda *call: call[2] * math.nan if faults.pop() else None)

    def inputs_at(is_due, x):
        faults.append(is_due)
        return (x,), {}

    [incident] = train_simply(model, inputs_at).incidents
    assert (incident.step, incident.subject) == (STEP, None)


def test_nan_targets_are_named():
    model = nn.Linear(6, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watch(model, optimizer, every=nbmonitor.Every(metrics=0)) as monitor:
        for step in range(1, STEP + 1):
            x = batch_of(step)[0]
            y = spoilt(x[:, :1]) if step == STEP else x[:, :1]
            optimizer.zero_grad()
            (loss := F.mse_loss(outputs := model(x), y)).backward()
            optimizer.step()
            monitor.step(loss, outputs=outputs, targets=y)
    [incident] = monitor.incidents
    assert (incident.subject, incident.evidence["argument"]) == ("loss", "targets")
    assert incident.evidence["example"] == 3


@pytest.mark.parametrize("fault", SUBJECTS)
def test_under_a_scaler_only_what_it_does_not_skip_is_an_incident(fault):
    net, scaler = Branches(), torch.amp.GradScaler("cpu", init_scale=128)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    if fault == "update":
        ruin_at(STEP, optimizer, net.right.weight)
    with watch(net, optimizer) as monitor:
        for step in range(1, STEP + 4):
            with torch.autocast("cpu", torch.float16):
                loss = loss_with(fault if step == STEP else None, net, net, *batch_of(step))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            monitor.step(loss)
    # That loss is NaN with finite gradients, and that input ruins batch norm's statistics.
    if fault in ("update", "loss", "input"):
        assert_origin(monitor.run, fault)
    else:
        assert monitor.run.series("amp/skipped")[STEP] == 1
        assert monitor.incidents == []


class Late:
    """An event of a device that is always as far behind as it can be."""

    def __init__(self, sent, source):
        self.sent, self.source, self.pinned = sent, source.clone(), torch.full_like(source, 7)
        self.has_arrived = False
        sent.append(self)

    def query(self):
        return self.has_arrived

    def synchronize(self):
        while not self.has_arrived:
            first = self.sent.pop(0)
            first.pinned.copy_(first.source)
            first.has_arrived = True


@pytest.fixture
def _late_device(monkeypatch):
    sent = []

    def send(self, tensor):
        self._latest["stream"] = event = Late(sent, tensor)
        self.on_send(event)
        return event.pinned

    monkeypatch.setattr(devices, "on_host", lambda _: False)
    monkeypatch.setattr(devices.Transfers, "send", send)


@pytest.mark.usefixtures("_late_device")
@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("fault", SUBJECTS)
def test_on_a_device_a_bad_gradient_shows_too_late_to_run_the_step_again(fault, micro_batches):
    run = train(Branches(), fault, micro_batches=micro_batches).run
    if "backward" in fault:
        [finding] = [each for each in run.findings if each.rule == "non_finite"]
        assert (finding.step, finding.subject) == (STEP, None)
        assert "cannot run again" in finding.message
    else:
        assert_origin(run, fault)


def test_the_saved_step_gives_the_same_nan_and_the_run_file_has_no_batch():
    monitor = train(Branches(), "input", micro_batches=3)
    [incident] = monitor.incidents
    x = batch_of(STEP, 1)[0]
    assert torch.equal(incident.batch[:5], x[:5])
    assert x[0].numpy().tobytes() not in Path("run.h5").read_bytes()
    assert monitor.run.incidents[0].batch is None
    with pytest.raises(ValueError, match=r"monitor\.incidents"):
        monitor.run.incidents[0].save("step.pt")

    saved, net = torch.load(incident.save("found/step.pt")), Branches()
    net.load_state_dict(saved["state_dict"])
    assert all(each.isfinite().all() for each in net.parameters())
    torch.set_rng_state(saved["rng_states"]["cpu"])
    assert net(*saved["args"], **saved["kwargs"]).isnan().all()
    assert (saved["step"], saved["micro_batch"], saved["weights_are_updated"]) == (STEP, 1, False)


def spiking(is_due, steps):
    """In micro-batch 1, the gradient grows on its way back through layer 2."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(4)))
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), {}
    with watch(model, optimizer) as monitor:
        for step in range(1, steps + 1):
            for index, batch in enumerate(monitor.batches([batch_of(step, at) for at in range(3)])):
                hidden = model[:3](batch[0])
                if is_due(step) and index == 1:
                    hidden.register_hook(lambda gradient: gradient * 1000)
                (loss := F.cross_entropy(model[3](hidden), batch[1])).backward()
                losses[step, index] = loss.item()
                monitor.observe(loss, metadata=index)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            monitor.step()
    return monitor, losses


def test_a_spike_that_clipping_hides_has_its_layer_batch_weights_and_sample():
    monitor, losses = spiking(lambda step: step == STEP, 60)
    [incident] = monitor.incidents
    assert (incident.step, incident.kind, incident.subject) == (STEP, "gradient_spike", "2")
    assert (incident.micro_batch, incident.metadata) == (1, 1)
    assert torch.equal(incident.batch[0], batch_of(STEP, 1)[0])
    assert STEP in monitor.run.stats("gradients", "2.weight").index
    assert STEP + 1 in monitor.run.stats("activations", "2").index

    saved = torch.load(incident.save("step.pt"))
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(4)))
    model.load_state_dict(saved["state_dict"])
    assert F.cross_entropy(model(saved["batch"][0]), saved["batch"][1]) == losses[STEP, 1]


def test_a_loss_spike_has_its_batch():
    model, optimizer = classifier()
    data = batches(80)
    data[STEP - 1] = 40 * data[STEP - 1][0], (data[STEP - 1][1] + 1) % 3
    with watch(model, optimizer) as monitor:
        for x, y in data:
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            monitor.step(loss)
    [incident] = [each for each in monitor.incidents if each.kind == "loss_spike"]
    assert incident.step == STEP
    assert torch.equal(incident.batch, data[STEP - 1][0])


def test_a_run_that_keeps_spiking_has_few_samples_and_keeps_few_batches():
    calm, _ = spiking(lambda _: False, 400)
    usual = len(calm.run.stats("gradients", "2.weight"))
    monitor, _ = spiking(lambda step: step > 30 and step % 5 == 0, 400)
    assert len(monitor.run.stats("gradients", "2.weight")) <= usual + 20
    has_batch = [each.batch is not None for each in monitor.incidents]
    assert 20 <= len(has_batch) < 40
    assert has_batch == [True] * 4 + [False] * (len(has_batch) - 8) + [True] * 4


def test_the_bad_output_is_sampled_at_its_step():
    run = train(Branches(), "forward", micro_batches=3).run
    assert run.stats("activations", "left").loc[STEP, "non_finite"] == 64
    assert run.stats("activations", "right").loc[STEP, "non_finite"] == 0
    assert run.stats("gradients", "head.weight").loc[STEP, "non_finite"] == 24


def test_a_gradient_penalty_leaves_no_batch_alive():
    (model, optimizer), alive = classifier(), []
    with watch(model, optimizer) as monitor:
        for step in range(30):
            x, y = batch_of(step)
            alive.append(weakref.ref(x))
            loss = F.cross_entropy(model(x), y)
            gradients = torch.autograd.grad(loss, [*model.parameters()], create_graph=True)
            optimizer.zero_grad()
            (loss + sum(each.square().sum() for each in gradients)).backward()
            optimizer.step()
            monitor.step(loss)
        assert sum(each() is not None for each in alive) == 1
        pickle.dumps(model(x))


NOISE, CALLS = np.random.default_rng(0), 0


class Annealer:
    def __init__(self):
        self.calls, self.sums = 0, np.zeros(1)

    def value(self):
        global CALLS
        self.calls, CALLS = self.calls + 1, CALLS + 1
        self.sums += NOISE.random()
        return 1.0


def test_the_objects_and_variables_that_forward_reaches_are_put_back():
    class Annealed(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.annealer.value()

    model, reference, calls = Annealed(6, 1), copy.deepcopy(NOISE), CALLS
    model.annealer = Annealer()
    monitor = train_simply(model, lambda is_due, x: ((spoilt(x) if is_due else x,), {}))
    assert [each.subject for each in monitor.incidents] == ["input"]
    assert model.annealer.calls == CALLS - calls == STEP + 1
    assert model.annealer.sums[0] == sum(reference.random() for _ in range(STEP + 1))
    assert NOISE.random() == reference.random()


def run_steps(model, loss_at, *, before_update=lambda _: None):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with watch(model, optimizer) as monitor:
        for step in range(1, STEP + 2):
            optimizer.zero_grad()
            (loss := loss_at(step == STEP, batch_of(step)[0])).backward()
            before_update(step == STEP)
            optimizer.step()
            monitor.step(loss)
    return monitor.incidents


@pytest.mark.parametrize("rollouts", [1, 40])
@pytest.mark.parametrize("fault", ["second view", "spike", "loss"])
def test_the_batch_is_that_of_the_call_that_was_trained_on(fault, rollouts):
    model, given = classifier()[0], []

    def loss_at(is_due, x):
        with torch.no_grad():
            for _ in range(rollouts):
                model(x[:1] * (math.nan if is_due and fault == "loss" else 1))
        # A batch that the loop drops.
        model(spoilt(x) if is_due else x)
        views = (x * 30, x) if is_due and fault == "spike" else (x, x + 1)
        views = (x, spoilt(x)) if is_due and fault == "second view" else views
        given.append(views[fault == "second view"])
        loss = (model(views[0]) - model(views[1])).square().mean()
        return loss + (math.nan if is_due and fault == "loss" else 0)

    incident = run_steps(model, loss_at)[0]
    subject = {"second view": "input", "spike": incident.subject, "loss": "loss"}[fault]
    assert (incident.step, incident.subject) == (STEP, subject)
    torch.testing.assert_close(incident.batch, given[STEP - 1], equal_nan=True)


def test_code_after_a_frozen_backbone_is_not_taken_for_the_input():
    model = nn.ModuleList([nn.Linear(6, 4).requires_grad_(False), nn.Linear(4, 1)])

    def loss_at(is_due, x):
        features = model[0](x) * (not is_due)
        return model[1](features / features.norm()).square().mean()

    [incident] = run_steps(model, loss_at)
    assert (incident.step, incident.subject) == (STEP, None)
    assert "between modules" in incident.message


def test_a_loss_that_a_module_keeps_for_the_loop_is_that_modules():
    class Router(nn.Linear):
        def forward(self, x):
            scores = super().forward(x)
            self.balance = (scores.square() + self.shift).log().mean()
            return scores

    model = nn.Sequential(Router(6, 4), nn.Linear(4, 1))

    def loss_at(is_due, x):
        model[0].shift = -1e3 if is_due else 1.0
        return model(x).square().mean() + model[0].balance

    assert [(each.step, each.subject) for each in run_steps(model, loss_at)] == [(STEP, "0")]


@pytest.mark.parametrize("form", ["numpy", "object", "time first", "packed"])
def test_the_bad_example_in_batches_of_other_forms(form):
    class Batch:
        def __init__(self, x):
            self.x = x

    class Reader(nn.LSTM):
        def forward(self, given):
            given = torch.tensor(given) if form == "numpy" else getattr(given, "x", given)
            return super().forward(given)[1][0]

    model = Reader(2, 3, batch_first=form != "time first")

    def loss_at(is_due, x):
        x = x.reshape(8, 3, 2).clone()
        x[5, 1] *= math.nan if is_due else 1
        packed = nn.utils.rnn.pack_sequence([*x[:7], x[7].repeat(2, 1)], enforce_sorted=False)
        forms = {"numpy": x.numpy(), "object": Batch(x), "time first": x.transpose(0, 1)}
        return model(forms.get(form, packed)).square().mean()

    [incident] = run_steps(model, loss_at)
    assert (incident.subject, incident.evidence["example"]) == ("input", 5)


@pytest.mark.parametrize(
    ("factor", "kind", "subject"),
    [(math.nan, "non_finite", "2.bias"), (1e4, "gradient_spike", "2")],
)
def test_a_gradient_that_the_loop_changes_after_backward(factor, kind, subject):
    model = classifier()[0]

    def before_update(is_due):
        model[2].bias.grad.mul_(factor if is_due else 1)

    incident = run_steps(model, lambda _, x: model(x).mean(), before_update=before_update)[0]
    assert (incident.step, incident.kind, incident.subject) == (STEP, kind, subject)


@pytest.mark.parametrize("order", ["step, update", "step, backward, update", "a step for each"])
@pytest.mark.parametrize("factor", [math.nan, 1e4])
def test_the_batch_is_right_wherever_the_loop_ends_its_step(order, factor):
    model, optimizer = classifier()
    with watch(model, optimizer) as monitor:
        for step in range(1, 3 * STEP + 6):
            x, y = batch_of(step)
            logits = model(x)
            logits.register_hook(lambda each, by=factor if step == 3 * STEP + 1 else 1: each * by)
            loss = F.cross_entropy(logits * 1, y)
            if order != "step, backward, update":
                loss.backward()
            if order != "a step for each":
                monitor.step(loss, metadata=step)
            if order == "step, backward, update":
                loss.backward()
            if order != "a step for each" or step % 3 == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            if order == "a step for each":
                monitor.step(loss, metadata=step)
    [incident] = monitor.incidents
    # A spike is in the norm of the whole update.
    is_later = order == "a step for each" and factor == factor
    assert (incident.step, incident.metadata) == (3 * STEP + 1 + 2 * is_later, 3 * STEP + 1)
    assert torch.equal(incident.batch, batch_of(3 * STEP + 1)[0])


def test_the_second_update_of_a_step_meets_what_the_first_has_ruined():
    net = Branches()
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    ruin_at(2 * STEP - 1, optimizer, net.right.weight)
    with watch(net, optimizer) as monitor:
        for step in range(1, STEP + 2):
            for index in range(2):
                optimizer.zero_grad()
                (loss := loss_with(None, net, net, *batch_of(step, index))).backward()
                optimizer.step()
            monitor.step(loss)
    assert_origin(monitor.run, "update")


@pytest.mark.parametrize("fault", ["input", "loss", "backward"])
def test_an_open_monitor_knows_why_its_loop_broke(fault):
    net = Branches()
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    with watch(net, optimizer) as monitor:
        for step in range(1, STEP + 2):
            loss = loss_with(fault if step == STEP else None, net, net, *batch_of(step))
            if loss.isnan():
                break
            optimizer.zero_grad()
            loss.backward()
            if not nn.utils.clip_grad_norm_(net.parameters(), 1.0).isfinite():
                break
            optimizer.step()
            monitor.step(loss)
        assert [(each.step, each.subject) for each in monitor.incidents] == [
            (STEP, SUBJECTS[fault])
        ]
    assert_origin(monitor.run, fault)


def test_a_look_at_the_trained_model_and_a_late_scalers_first_skip_are_no_incidents():
    (model, optimizer), scaler = classifier(), torch.amp.GradScaler("cpu", enabled=False)
    with watch(model, optimizer) as monitor:
        for step, (x, y) in enumerate(batches(STEP + 3), 1):
            if step == STEP:
                scaler = torch.amp.GradScaler("cpu")
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            model[0].bias.grad *= math.inf if step == STEP else 1
            scaler.step(optimizer)
            scaler.update()
            monitor.step(loss)
        model.eval()(spoilt(x))
    assert (monitor.incidents, monitor.findings) == ([], [])


def test_a_generators_nan_is_not_taken_for_the_discriminators_input():
    model = nn.ModuleDict({"generator": Branches(), "discriminator": nn.Linear(3, 1)})

    def loss_at(is_due, x):
        model.generator.left.fault = "forward" if is_due else None
        return model.discriminator(model.generator(x).detach()).mean()

    assert [each.subject for each in run_steps(model, loss_at)] == ["generator.left"]
