"""Which tensors are read, and when."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.export import export

from nbmonitor import Every, MonitorWarning
from nbmonitor.schema import KINDS
from nbmonitor.stats import parameters
from nbmonitor.stats.activations import ActivationSample
from nbmonitor.torch_utils import memory
from tests import reference
from tests.monitor.helpers import batches, classifier, steps_of, train, update, watch


def trained(count, **options):
    model, optimizer = classifier()
    with watch(model, optimizer, **options) as monitor:
        train(monitor, model, optimizer, count)
    return monitor.run


def test_intervals():
    run = trained(9, every=Every(tensors=4, update_ratios=3, learning_rate=5, loss=0, system=6))
    assert steps_of(run, "parameters", "0.weight") == steps_of(run, "activations", "1") == [1, 4, 8]
    assert steps_of(run, "updates", "0.weight") == [1, 3, 4, 6, 8, 9]
    assert run.histograms("updates", "0.weight").steps.tolist() == [1, 4, 8]
    assert run.series("learning_rate/0").index.tolist() == [1, 5]
    assert run.series("system/total_batches").to_dict() == {1: 1, 6: 6, 9: 9}
    assert "loss/total" not in run.names


def test_kinds_globs_and_bins():
    options = {"tensors": ["gradients", "activations"], "include": "0*", "exclude": ["*.bias"]}
    run = trained(1, bins=0, **options)
    assert {kind: run.tensor_names(kind) for kind in KINDS if run.tensor_names(kind)} == {
        "gradients": ["0.weight"],
        "activations": ["0"],
    }
    assert run.histograms("gradients", "0.weight").counts.size == 0
    model, optimizer = classifier()
    update(model, optimizer, *batches(1)[0])
    norm = torch.cat([p.grad.double().view(-1) for p in model.parameters()]).norm()
    assert run.series("gradient_norm/total")[1] == pytest.approx(norm.item())
    assert not any(map(trained(1, tensors=(), path="none.h5").tensor_names, KINDS))


@pytest.mark.parametrize(("kind", "order"), [("mean_magnitude", 1), ("l2", 2)])
def test_update_ratios(kind, order):
    model, optimizer = classifier()
    before = reference.flat(model[0].weight)
    with watch(model, optimizer, update_ratio=kind, tensors=["updates"]) as monitor:
        train(monitor, model, optimizer, 1)
    change = reference.flat(model[0].weight) - before
    truth = np.log10(np.linalg.norm(change, order) / np.linalg.norm(before, order))
    assert monitor.run.stats("updates", "0.weight")["log_ratio"][1] == pytest.approx(truth)


@pytest.mark.parametrize("count", [6, 70])
@pytest.mark.parametrize("given", [False, True])
def test_with_no_update_the_sample_is_taken_in_step(given, count):
    model, optimizer = classifier()
    with watch(model, optimizer if given else None, every=Every(tensors=3)) as monitor:
        for step, (x, y) in enumerate(batches(count), 1):
            loss = F.cross_entropy(model(x), y)
            model.zero_grad()
            loss.backward()
            monitor.step(loss)
            if step == 6:
                gradient = model[0].weight.grad.clone()
    run, due = monitor.run, [1, *range(3, count + 1, 3)]
    assert steps_of(run, "gradients", "0.weight") == steps_of(run, "activations", "0") == due
    assert run.tensor_names("updates") == []
    reference.assert_recorded(run, "gradients", "0.weight", {6: gradient})


def test_a_due_sample_waits_for_the_next_update():
    model, optimizer = classifier()
    with watch(model, optimizer, every=Every(tensors=10)) as monitor:
        for step, (x, y) in enumerate(batches(24), 1):
            F.cross_entropy(model(x), y).backward()
            if step % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
            monitor.step()
    for kind in KINDS:
        assert steps_of(monitor.run, kind, "0" if "activation" in kind else "0.bias") == [4, 12, 20]


def test_long_accumulation_does_not_sample_every_micro_batch(monkeypatch):
    model, optimizer = classifier()
    finished, finish = [], ActivationSample.discard
    monkeypatch.setattr(ActivationSample, "discard", lambda s: (finished.append(s), finish(s)))
    with watch(model, optimizer, every=Every(tensors=50)) as monitor:
        for step, (x, y) in enumerate(batches(80), 1):
            F.cross_entropy(model(x), y).backward()
            if step % 40 == 0:
                optimizer.step()
            monitor.step()
    assert steps_of(monitor.run, "updates", "0.bias") == [40, 80]
    assert steps_of(monitor.run, "activations", "0") == [80]
    assert len(set(finished)) == 9


def test_each_optimizer_waits_for_its_own_update():
    model, _ = classifier()
    optimizers = {key: torch.optim.SGD(model[i].parameters()) for key, i in (("a", 0), ("b", 2))}
    with watch(model, optimizers, every=Every(tensors=4)) as monitor:
        for step, (x, y) in enumerate(batches(9), 1):
            update(model, optimizers["a"], x, y)
            if step % 3 == 0:
                optimizers["b"].step()
            monitor.step()
    assert steps_of(monitor.run, "gradients", "0.bias") == [1, 4, 8]
    assert steps_of(monitor.run, "gradients", "2.bias") == [3, 6, 9]
    assert monitor.run.series("learning_rate/b/0").index.tolist() == [3, 6, 9]


def test_divergence_is_recorded_not_raised():
    model, optimizer = classifier()
    with watch(model, optimizer, every=Every(tensors=1)) as monitor:
        x, y = batches(1)[0]
        for inputs in (x, x * torch.inf, x):
            monitor.step(update(model, optimizer, inputs, y)[0])
    assert monitor.run.stats("parameters", "2.bias")["non_finite"].tolist() == [0, 0, 3]
    assert monitor.run.series("gradient_norm/total").isna().tolist() == [False, True, True]


def test_updates_are_skipped_when_their_copy_would_not_fit(monkeypatch):
    monkeypatch.setattr(parameters, "_SMALL_COPY_BYTES", 0)
    monkeypatch.setattr(memory, "free_bytes", lambda _: 100)
    with pytest.warns(MonitorWarning, match="updates: there is no room") as caught:
        run = trained(2, every=Every(tensors=1))
    assert len(caught) == 1
    assert (run.tensor_names("updates"), steps_of(run, "gradients", "0.bias")) == ([], [1, 2])


def test_an_output_that_is_changed_through_data_has_its_own_statistics():
    class Sign(torch.nn.Module):
        def forward(self, x):
            x.data = x.data.sign()
            return x

    model = torch.nn.Sequential(torch.nn.Linear(3, 4), Sign())
    with watch(model, torch.optim.SGD(model.parameters())) as monitor:
        (outputs := model(torch.randn(5, 3))).sum().backward()
        monitor.step()
    for name in ("1", "(model)"):
        reference.assert_recorded(monitor.run, "activations", name, {1: outputs})


@pytest.mark.parametrize("kernel", ["c", "torch"])
def test_the_users_memory_can_still_be_freed(kernel, monkeypatch):
    monkeypatch.setenv("NBMONITOR_KERNELS", kernel)
    model, targets = torch.nn.Linear(100, 100), torch.zeros(400, dtype=torch.int64)
    optimizer = torch.optim.SGD(model.parameters())
    with watch(model, optimizer) as monitor:
        for _ in range(2):
            loss, logits = update(model, optimizer, torch.randn(400, 100), targets)
            monitor.step(loss, outputs=logits, targets=targets)
    for tensor in (model.weight, model.weight.grad, logits, targets):
        assert tensor.untyped_storage().resize_(0).nbytes() == 0


def test_a_strict_export_works_before_a_sampled_step():
    model, optimizer = classifier()
    with watch(model, optimizer) as monitor:
        train(monitor, model, optimizer, 1)
        x = batches(1)[0][0]
        assert torch.equal(export(model, (x,), strict=True).module()(x), model(x))
