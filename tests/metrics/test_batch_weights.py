"""A mean over batches is the loss of all their targets at once, and examples are counted."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics as sk
from torch import nn

from nbmonitor import Evaluation, Every, MonitorWarning
from nbmonitor.torch_utils.scalars import leading_size
from tests.monitor.helpers import watch

pytestmark = pytest.mark.usefixtures("either_device")
ROWS = torch.arange(33).split(16)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def results(loader, observed, **options):
    """The same batches as an epoch, as a pass, and as one step's micro-batches."""
    every = Every(system=1, tensors=0)
    with watch(nn.Linear(1, 1), every=every, evaluation=Evaluation(**options)) as monitor:
        for _ in monitor.epochs(1):
            for batch in monitor.batches(loader):
                monitor.step(**observed(batch))
        with monitor.validation():
            for batch in monitor.batches(loader):
                monitor.observe(**observed(batch))
        for batch in monitor.batches(loader):
            monitor.observe(**observed(batch))
        monitor.step()
    run = monitor.run
    assert not [gap for gap in run.gaps if gap["reason"] != "no target counted"]
    last = {name: run.series(name).iloc[-1] for name in run.names}
    found = {k.partition("/")[2]: v for k, v in last.items() if k.startswith("validation/")}
    for name, value in found.items():
        assert last[f"train_epoch/{name}"] == pytest.approx(value)
    assert last["loss/total"] == pytest.approx(found["loss"])
    return {**found, "examples": last.get("system/total_examples", 0) / 2}


def token_loss(logits, targets):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), targets.reshape(-1))


@pytest.mark.parametrize("length", [7, 40])
@pytest.mark.parametrize("form", ["batch-first", "time-first", "batch_dim", "flat", "squeezed"])
@pytest.mark.parametrize("padding", [None, "ignored", "masked"])
def test_tokens(length, form, padding):
    logits, targets = torch.randn(33, length, 5), torch.randint(5, (33, length))
    logits[-1] *= 10
    kept = torch.arange(length) < torch.randint(2, length, (33, 1)) + length * (padding is None)
    ignored = targets.masked_fill(~kept, -100)
    arranged = {
        "batch-first": lambda part: part,
        "flat": lambda part: part.flatten(0, 1),
        "squeezed": torch.squeeze,
    }.get(form, lambda part: part.transpose(0, 1))

    def observed(rows):
        rows = rows.rows if form == "batch_dim" else rows
        return {
            "loss": token_loss(logits[rows], ignored[rows]),
            "outputs": arranged(logits[rows]),
            "targets": arranged((targets if padding == "masked" else ignored)[rows]),
            "mask": arranged(kept[rows]) if padding == "masked" else None,
        }

    loader = [type("Opaque", (), {"rows": rows}) for rows in ROWS] if form == "batch_dim" else ROWS
    found = results(loader, observed, batch_dim=1 if form == "batch_dim" else None)
    assert found["loss"] == pytest.approx(token_loss(logits, ignored).item())
    assert found["accuracy"] == sk.accuracy_score(targets[kept], logits.argmax(-1)[kept])
    assert found["examples"] == 33


@pytest.mark.parametrize("shape", [(1,), (3,), (1, 4, 5)])
def test_a_squeezed_regression(shape):
    outputs, targets = torch.randn(2, 33, *shape)
    outputs[-1] += 5

    def observed(rows):
        z, y = outputs[rows].squeeze(), targets[rows].squeeze()
        return {"loss": F.mse_loss(z, y), "outputs": z, "targets": y}

    found = results([rows.tolist() for rows in ROWS], observed, task="regression")
    assert found["loss"] == pytest.approx(F.mse_loss(outputs, targets).item())
    assert found["mae"] == pytest.approx((outputs - targets).abs().mean().item())
    assert found["examples"] == 33


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("squeezed", ["outputs", "targets", "outputs targets"])
def test_a_squeezed_classification(order, squeezed):
    logits, targets = torch.randn(33, 4), torch.randint(4, (33,))

    def observed(rows):
        given = {"outputs": logits[rows], "targets": targets[rows]}
        loss = F.cross_entropy(*given.values())
        return {"loss": loss} | {k: v.squeeze() if k in squeezed else v for k, v in given.items()}

    found = results([rows.tolist() for rows in ROWS[::order]], observed)
    assert found["loss"] == pytest.approx(F.cross_entropy(logits, targets).item())
    assert found["accuracy"] == sk.accuracy_score(targets, logits.argmax(1))
    assert found["examples"] == 33


def test_pixels_are_not_examples_and_do_not_outweigh_batches_without_targets():
    logits, targets = torch.randn(33, 3, 6, 7), torch.randint(3, (33, 6, 7))

    def observed(rows):
        loss = F.cross_entropy(logits[rows], targets[rows])
        scored = {"outputs": logits[rows], "targets": targets[rows]}
        return {"loss": loss, **(scored if len(rows) == 1 else {})}

    found = results(ROWS, observed)
    assert found["loss"] == pytest.approx(F.cross_entropy(logits, targets).item())
    assert found["examples"] == 33


def test_soft_targets_weigh_as_much_as_indices_and_an_empty_batch_nothing():
    logits, targets = torch.randn(33, 4), torch.randint(4, (33,))
    targets[-1] = -100

    def observed(rows):
        y = F.one_hot(targets[rows], 4).float() if rows[0] == 16 else targets[rows]
        return {"loss": F.cross_entropy(logits[rows], y), "outputs": logits[rows], "targets": y}

    assert results(ROWS, observed)["loss"] == pytest.approx(F.cross_entropy(logits, targets).item())


@pytest.mark.parametrize("container", [list, tuple])
def test_lists_of_images(container):
    def batch(size):
        images = container(torch.rand(3, 5 + n, 6) for n in range(size))
        return images, container({"boxes": torch.rand(2, 4)} for _ in range(size))

    sizes = [12, 4, 3, 2, 1]
    found = results([batch(size) for size in sizes], lambda batch: {"loss": len(batch[0])})
    assert found["loss"] == pytest.approx(np.average(sizes, weights=sizes))
    assert found["examples"] == sum(sizes)


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        ([torch.ones(3, 20, 30), torch.ones(3, 30, 20)], 2),
        (([torch.ones(3, 4, 4)] * 5, torch.ones(5)), 5),
        (([torch.ones(6, 3, 4, 4)] * 2, torch.ones(6)), 6),
        (([torch.ones(3, 9, 4)] * 2, torch.ones(3)), 3),
        ([torch.ones(3, 24, 7), torch.ones(3, 12, 7)], 3),
        (([torch.ones(4), torch.ones(6)], torch.ones(2)), 2),
        ({"text": ["a", "b", "c"], "label": torch.ones(3)}, 3),
        ((torch.ones(9, 4, 5), torch.ones(4)), 4),
        ((torch.ones(9, 4).long(), torch.ones(7, 4).long()), 4),
        ((torch.ones(9, 4), torch.ones(7, 4)), None),
        ([{"image": torch.ones(3, 20, 30), "height": 20}] * 4, 4),
        ([(torch.ones(3, 20, 30), 7)] * 5, 5),
        (([torch.ones(3, 20, 30)] * 4, [torch.ones(1, 20, 30)] * 4), 4),
        ([torch.ones(n) for n in range(1, 21)], 20),
        ([torch.ones(4, 2), torch.ones(4)] * 5, 4),
        ([torch.ones(4)] * 10, None),
        ([], None),
    ],
)
def test_examples_in_a_loaders_batch(batch, size):
    assert leading_size(batch) == size


@pytest.mark.parametrize(("missing", "options"), [(np.nan, {}), (-999.5, {"ignore_index": -999.5})])
def test_missing_targets_of_a_regression(missing, options):
    outputs, targets = torch.randn(2, 33, 2)
    kept = torch.rand(33, 2) < 0.7
    targets[~kept] = missing

    def observed(rows):
        z, y = outputs[rows], targets[rows]
        return {"loss": F.mse_loss(z[kept[rows]], y[kept[rows]]), "outputs": z, "targets": y}

    found = results(ROWS, observed, task="regression", metrics=["mae", "r2"], **options)
    columns = [(targets[kept[:, n], n], outputs[kept[:, n], n]) for n in range(2)]
    assert found["loss"] == pytest.approx(F.mse_loss(outputs[kept], targets[kept]).item())
    assert found["mae"] == pytest.approx(np.mean([sk.mean_absolute_error(*c) for c in columns]))
    assert found["r2"] == pytest.approx(np.mean([sk.r2_score(*c) for c in columns]), rel=1e-5)


@pytest.mark.parametrize(("options", "mae"), [({}, 51), ({"ignore_index": -100}, 2)])
def test_a_regression_ignores_minus_100_only_if_asked(options, mae):
    batch = {"loss": 1, "outputs": torch.zeros(2), "targets": torch.tensor([-100.0, 2])}
    assert results([None], lambda _: batch, task="regression", **options)["mae"] == mae


@pytest.mark.parametrize(
    ("task", "bad", "metric"),
    [("multiclass", 9, "accuracy"), ("binary", 2, "accuracy"), ("regression", np.inf, "mae")],
)
def test_one_bad_target_is_reported_and_its_batch_counts(task, bad, metric):
    outputs = torch.randn(24, 2) if task == "multiclass" else 3 * torch.randn(24)
    targets, good = torch.randint(2, (24,)).float(), torch.arange(24) != 20
    targets[20] = bad
    monitor = watch(nn.Linear(1, 1), evaluation=Evaluation(task))
    monitor.step(1)
    with pytest.warns(MonitorWarning, match="targets has 1 "), monitor, monitor.validation():  # noqa: PT031
        for z, y in zip(outputs.split(8), targets.split(8), strict=True):
            monitor.observe(outputs=z, targets=y)
    predicted = outputs.argmax(1) if task == "multiclass" else outputs > 0
    truth = (outputs - targets).abs() if task == "regression" else predicted == targets
    found = monitor.run.series(f"validation/{metric}").item()
    assert found == pytest.approx(truth[good].double().mean().item())
    assert [gap["what"] for gap in monitor.run.gaps] == ["metrics"]


@pytest.mark.parametrize(
    ("task", "missing", "dtype"),
    [
        ("binary", -100, torch.int64),
        ("binary", np.nan, torch.float32),
        ("multilabel", -100, torch.float32),
        ("regression", np.nan, torch.float64),
    ],
)
def test_a_long_run_of_like_batches_in_one_buffer(task, missing, dtype):
    kept, losses = torch.rand(9, 8, 3) < 0.6, torch.rand(9)
    targets = torch.empty(8, 3, dtype=dtype)

    def observed(index):
        torch.manual_seed(index)
        targets.random_(2).masked_fill_(~kept[index], missing)
        return {"loss": losses[index], "outputs": torch.zeros(8, 3), "targets": targets}

    found = results(range(9), observed, task=task)
    assert found["loss"] == pytest.approx(np.average(losses, weights=kept.sum((1, 2))))


def test_a_step_whose_targets_are_all_ignored_has_no_loss_and_is_no_divergence():
    logits, losses = torch.randn(8, 3), {}
    with watch(nn.Linear(1, 1)) as monitor:
        for step in range(1, 6):
            targets = torch.full((8,), -100 if step == 3 else step % 3)
            losses[step] = F.cross_entropy(logits, targets).item()
            monitor.step(losses[step], outputs=logits, targets=targets)
    assert np.isnan(losses.pop(3))
    assert monitor.run.series("loss/total").to_dict() == losses
    assert [(gap["step"], gap["reason"]) for gap in monitor.run.gaps] == [(3, "no target counted")]
    assert not monitor.findings
