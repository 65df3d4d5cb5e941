import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from nbmonitor import Every, MonitorWarning
from tests import reference
from tests.monitor.helpers import batches, classifier, steps_of, train, update, watch
from tests.monitor.scenarios import PackedLstm, TiedTransformer


def watch_steps(model, loss_of, count=1, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with watch(model, optimizer, every=Every(tensors=1), **options) as monitor:
        for _ in range(count):
            optimizer.zero_grad()
            loss_of().backward()
            optimizer.step()
            monitor.step()
    return monitor.run


def layer_by_layer(model, x):
    """Each layer's output and its gradient, without hooks or in-place changes."""
    outputs = []
    for layer in model:
        x = F.relu(x) if isinstance(layer, nn.ReLU) else layer(x)
        outputs.append(x)
    return outputs, torch.autograd.grad(x.square().sum(), outputs)


def check_layers(run, outputs, gradients):
    for name, (output, gradient) in enumerate(zip(outputs, gradients, strict=True)):
        reference.assert_recorded(run, "activations", str(name), {1: output})
        reference.assert_recorded(run, "activation_gradients", str(name), {1: gradient})


def selective(function, x):
    def policy(_context, operator, *_, **__):
        keep = operator in (torch.ops.aten.mul.Tensor, torch.ops.aten.addmm.default)
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    def contexts():
        return create_selective_checkpoint_contexts(policy)

    return checkpoint(function, x, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize("shape", [(5, 4), (5, 3, 4)])
@pytest.mark.parametrize("how", ["in place", "checkpoint", "reentrant", "selective"])
def test_outputs_and_their_gradients_equal_autograds(shape, how):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(how != "selective"), nn.Linear(6, 2), nn.Tanh())
    x = torch.randn(shape, requires_grad=True)
    forward = {
        "in place": lambda: model(x),
        "checkpoint": lambda: checkpoint(model, x, use_reentrant=False),
        "reentrant": lambda: checkpoint(model, x, use_reentrant=True),
        "selective": lambda: selective(model, x),
    }[how]
    run = watch_steps(model, lambda: forward().square().sum())
    assert run.tensor_names("activations") == [*"0123", "(model)"]
    check_layers(run, *layer_by_layer(model, x))


def test_a_view_gets_its_own_gradient_not_its_bases():
    model = nn.Sequential(nn.Linear(4, 6), nn.Unflatten(1, (2, 3)))

    def loss_of():
        hidden = model[0](torch.randn(5, 4))
        return 2 * model[1](hidden).sum() + hidden.sum()

    run = watch_steps(model, loss_of)
    assert [run.stats("activation_gradients", name)["mean"][1] for name in "01"] == [3, 2]


@pytest.mark.parametrize("passed", [True, False])
def test_gradients_are_divided_by_the_scale_that_was_used(passed):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 6), nn.Tanh()), torch.randn(5, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)
    with watch(model, optimizer, scaler=scaler if passed else None) as monitor:
        scaler.scale(model(x).square().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        monitor.step()
    check_layers(monitor.run, *layer_by_layer(model, x))


def test_further_calls_and_outputs_get_a_suffix():
    model = PackedLstm()
    run = watch_steps(
        model, lambda: model(batches(1)[0][0]).sum() + model.out(torch.ones(2, 5)).sum()
    )
    assert run.tensor_names("activations") == [
        *("lstm", "lstm:1:0", "lstm:1:1", "out", "(model)", "out#2")
    ]
    assert run.stats("activations", "lstm")["count"][1] == 13 * 5


def test_the_model_is_described_in_execution_order():
    model = TiedTransformer()
    run = watch_steps(model, lambda: model(torch.zeros(4, 5).long()).sum())
    modules = {module["name"]: module for module in run.info["model"]["modules"]}
    assert modules["encoder.layers.0.self_attn.out_proj"]["outputs"] is None
    assert modules["encoder.layers.0.linear1"]["outputs"] == [[4, 5, 16]]
    assert modules["(model)"]["parameter_count"] == sum(p.numel() for p in model.parameters())
    layer = [modules[f"encoder.layers.0.{name}"]["order"] for name in ("norm1", "linear1", "norm2")]
    assert layer == sorted(layer)


def test_only_the_first_training_batch_of_a_step_is_sampled():
    model, optimizer = classifier()
    with watch(model, optimizer) as monitor:
        with monitor.validation():
            model(torch.randn(2, 6))
        model.eval()(torch.randn(3, 6))
        model.train()(torch.randn(4, 6))
        for x, y in monitor.batches(batches(1, size=5) + batches(1, size=7)):
            loss = F.cross_entropy(model(x), y)
            monitor.observe(loss)
            loss.backward()
        optimizer.step()
        monitor.step()
    for kind in ("activations", "activation_gradients"):
        assert sorted(monitor.run.tensor_names(kind)) == ["(model)", *"012"]
        assert monitor.run.stats(kind, "2")["count"].to_dict() == {1: 15}


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(3, 8), (16, 3)),
        (lambda: nn.Linear(3, 8), (16, 5, 3)),
        (lambda: nn.Linear(3, 8), (16, 5, 5, 3)),
        (lambda: nn.Conv1d(3, 8, 1), (16, 3, 5)),
        (lambda: nn.Conv2d(3, 8, 1), (16, 3, 5, 5)),
    ],
)
@pytest.mark.parametrize(
    ("module", "function", "statistic", "share"),
    [
        (nn.ReLU, F.relu, "dead_fraction", 2 / 8),
        (nn.GELU, F.gelu, "dead_fraction", 2 / 8),
        (nn.Tanh, torch.tanh, "saturated_fraction", 3 / 8),
        (nn.Sigmoid, torch.sigmoid, "saturated_fraction", 3 / 8),
    ],
)
def test_dead_and_saturated_units(layer, shape, module, function, statistic, share):
    torch.manual_seed(0)
    model, x = nn.Sequential(layer(), module(), nn.Identity()), torch.randn(shape)
    with torch.no_grad():
        model[0].bias.copy_(torch.tensor([-20, -20, 20, 0, 0, 0, 0, 0]))
    run = watch_steps(model, lambda: model(x).sum(), count=2)
    assert run.stats("activations", "1")[statistic].tolist() == [share, share]
    assert run.stats("activations", "0")[statistic].isna().all()
    called = watch_steps(model, lambda: model[2](function(model[0](x))).sum(), 2, path="called.h5")
    assert called.stats("activations", "0")[statistic][2] == share


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
def test_eval_mode_and_torchscript_say_why_there_are_no_activations():
    model, optimizer = classifier()
    with watch(model.eval(), optimizer) as monitor:
        train(monitor, model, optimizer, 1)
    assert "eval mode" in monitor.run.gaps[0]["reason"]
    scripted = torch.jit.script(model.train())
    with pytest.warns(MonitorWarning, match="TorchScript"):
        watch_steps(scripted, lambda: scripted(torch.ones(1, 6)).sum(), tensors=["activations"])


def test_vmap_inside_a_sampled_step_is_left_alone():
    model, optimizer = classifier()
    with watch(model, optimizer) as monitor:
        x, y = batches(1)[0]
        assert torch.vmap(model)(x).shape == (8, 3)
        monitor.step(update(model, optimizer, x, y)[0])
    assert steps_of(monitor.run, "activations", "0") == [1]
    assert "0#2" not in monitor.run.tensor_names("activations")
