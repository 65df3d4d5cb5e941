"""Steps, epochs, passes and logged values."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics as sk

from nbmonitor import Evaluation, Every, MonitorWarning, open_run
from nbmonitor.metrics import accumulator
from tests.monitor.helpers import assert_no_hooks, batches, classifier, train, update, watch


def test_epochs_and_passes_equal_scikit_learn():
    model, optimizer = classifier()
    data, held_out = batches(4) + batches(1, size=3), batches(2, seed=5) + batches(1, size=2)
    seen, passes = [], []
    evaluation = Evaluation(class_names=["a", "b", "c"])
    with watch(model, optimizer, every=Every(metrics=4), evaluation=evaluation) as monitor:
        for _ in monitor.epochs(2):
            for x, y in monitor.batches(data):
                loss, logits = update(model, optimizer, x, y)
                monitor.step(loss, outputs=logits, targets=y)
                seen.append((logits.detach(), y))
            with monitor.validation(), torch.no_grad():
                passes.append([(model(x), y) for x, y in held_out])
                for logits, y in monitor.batches(passes[-1]):
                    monitor.observe(F.cross_entropy(logits, y), outputs=logits, targets=y)

    def check(prefix, step, pairs):
        logits, y = (torch.cat(part) for part in zip(*pairs, strict=True))
        f1 = sk.f1_score(y, logits.argmax(1), average="macro", zero_division=0)
        assert run.series(f"{prefix}/f1")[step] == pytest.approx(f1)
        assert run.series(f"{prefix}/accuracy")[step] == sk.accuracy_score(y, logits.argmax(1))
        if prefix != "train":
            assert run.series(f"{prefix}/loss")[step] == pytest.approx(F.cross_entropy(logits, y))
            truth = sk.confusion_matrix(y, logits.argmax(1), labels=range(3))
            matrix = run.confusion_matrix(prefix, step)
            assert (matrix.values.tolist(), list(matrix.index)) == (truth.tolist(), [*"abc"])

    run = monitor.run
    assert run.series("train/accuracy").index.tolist() == [1, 4, 8]
    check("train", 4, seen[:4])
    check("train", 8, seen[5:8])
    for epoch in range(2):
        check("train_epoch", 5 * epoch + 5, seen[5 * epoch : 5 * epoch + 5])
        check("validation", 5 * epoch + 5, passes[epoch])
    assert run.to_pandas()["epoch"].tolist() == [0] * 5 + [1] * 5
    assert run.series("system/total_examples")[10] == 70


def test_outside_epochs_metrics_cover_the_batches_since_the_last_point():
    with watch(classifier()[0], every=Every(metrics=3, loss=2)) as monitor:
        for right in (1, 0, 1, 1, 0, 0):
            monitor.step(right, outputs=torch.eye(3)[:1], targets=torch.tensor([1 - right]))
    assert monitor.run.series("train/accuracy").to_dict() == {1: 1, 3: 1 / 2, 6: 1 / 3}
    assert monitor.run.series("loss/total").to_dict() == {1: 1, 2: 0, 4: 1, 6: 0}


@pytest.mark.parametrize(
    ("options", "shape", "target_shape", "mask_shape"),
    [
        ({}, (4, 3), (4,), None),
        ({}, (4, 3, 5), (4, 5), (4,)),
        ({}, (4, 5, 3), (4, 5), (4, 5)),
        ({"class_dim": 0}, (4, 4), (4,), None),
        ({"task": "binary"}, (4, 1), (4,), (4,)),
        ({"task": "binary"}, (1, 4), (4,), None),
        ({"task": "multilabel"}, (4, 3), (4, 3), (4,)),
        ({"task": "multilabel"}, (4,), (4,), None),
        ({"task": "regression"}, (4, 3), (4, 3), (4, 3)),
    ],
)
def test_batches_scored_together_equal_those_scored_at_once(
    monkeypatch, options, shape, target_shape, mask_shape
):
    def metrics(path):
        torch.manual_seed(0)
        # One set of tensors, overwritten for each batch.
        outputs, targets = torch.empty(shape), torch.empty(target_shape, dtype=torch.long)
        mask = mask_shape and torch.empty(mask_shape, dtype=torch.bool)
        model, every = classifier()[0], Every(metrics=40)
        with watch(model, None, path, every=every, evaluation=Evaluation(**options)) as monitor:
            for _ in monitor.epochs(2):
                for step in range(50):
                    outputs.normal_(), targets.random_(2), mask_shape and mask.random_(2)
                    with torch.inference_mode(step % 2 == 1):
                        monitor.step(outputs=outputs, targets=targets, mask=mask)
        assert not monitor.run.gaps
        return monitor.run.to_pandas().filter(like="train").dropna(how="all")

    together = metrics("together.h5")
    monkeypatch.setattr(accumulator, "_MAX_BATCHES", 0)
    assert together.index.tolist() == [1, 40, 50, 80, 100]
    np.testing.assert_allclose(together, metrics("at_once.h5"), rtol=1e-12)


@pytest.mark.parametrize("ignored", [-100, 2])
def test_usual_batches_among_others_equal_numpy(ignored):
    torch.manual_seed(0)
    outputs, hits, losses, expected = torch.empty(6, 4), [], [], {}
    options = {"every": Every(metrics=5), "evaluation": Evaluation(ignore_index=ignored)}
    with watch(classifier()[0], silence="all", **options) as monitor:
        for _ in monitor.epochs(1):
            for step in range(1, 41):
                # With ties, in memory that the next batch overwrites.
                given, targets = outputs.random_(3), torch.tensor([0, 1, 3])[torch.randint(3, (6,))]
                if step % 4 == 0:
                    targets[:3] = ignored
                elif step % 7 == 0:
                    given = given.T.contiguous().T
                elif step % 9 == 0:
                    given, targets = given[2:], targets[2:]
                elif step == 37:
                    given[1, 2] = torch.nan
                monitor.step(float(step), outputs=given, targets=targets)
                counted = targets.numpy() != ignored
                hits += [*(given.numpy().argmax(1) == targets.numpy())[counted]]
                losses += [step] * counted.sum()
                expected[step] = np.mean(hits) if step < 37 else np.nan
    found = monitor.run.series("train/accuracy")
    assert found.index.tolist() == [1, *range(5, 41, 5)]
    np.testing.assert_allclose(found, [expected[step] for step in found.index], rtol=1e-12)
    assert monitor.run.series("train_epoch/loss").tolist() == pytest.approx([np.mean(losses)])


def test_a_bad_target_among_batches_scored_together_is_the_only_one_left_out():
    with watch(classifier()[0], every=Every(metrics=5)) as monitor:
        with pytest.warns(MonitorWarning, match="Step 3: .* outside 0..2"):  # noqa: PT031
            for targets in ([0, 1], [0, 1], [0, 7], [0, 0], [1, 0]):
                monitor.step(outputs=torch.eye(3)[:2], targets=torch.tensor(targets))
        assert monitor.run.series("train/accuracy").to_dict() == {1: 1, 5: 4 / 7}
    assert [(gap["step"], gap["what"]) for gap in monitor.run.gaps] == [(3, "metrics")]


def test_metrics_that_fall_due_at_a_step_without_a_batch_are_kept():
    with watch(classifier()[0], every=Every(metrics=3)) as monitor:
        for target in (0, 1):
            monitor.step(outputs=torch.eye(3)[:1], targets=torch.tensor([target]))
        monitor.step()
    assert monitor.run.series("train/accuracy").to_dict() == {1: 1, 3: 0}


def test_batches_are_weighted_by_size_or_else_equally():
    with watch(classifier()[0]) as monitor:
        monitor.observe({"a": 1, "b": 10}, batch_size=3, metadata=[1])
        monitor.observe({"a": 5, "b": 20}, batch_size=torch.tensor(1), metadata=[2])
        monitor.observe({"a": np.nan}, batch_size=0)
        monitor.step()
        monitor.observe(1, batch_size=3)
        monitor.step(5, metadata={"ids": torch.tensor([7, 8])})
        monitor.step({"total": 2, "a": 9})
    run = monitor.run
    assert run.series("loss/a").to_dict() == {1: 2, 3: 9}
    assert run.series("loss/total").to_dict() == {1: 14.5, 2: 3, 3: 2}
    assert [run.batch_metadata(step) for step in (1, 2, 3)] == [[[1], [2]], {"ids": [7, 8]}, None]


def test_several_heads_and_named_passes():
    heads = {"kind": Evaluation(metrics=["recall"]), "size": Evaluation("regression")}
    outputs = {"kind": torch.eye(3), "size": torch.tensor([1.0, 2, 3]), "unused": None}
    targets = {"kind": torch.tensor([0, 1, 1]), "size": torch.tensor([1.0, 2, 6])}
    with watch(classifier()[0], evaluation=heads) as monitor:
        with monitor.validation("test"):
            monitor.observe({"a": 1, "b": 2}, outputs=outputs, targets=targets)
            monitor.log({"bleu": 0.5})
        with monitor.validation("predict"):
            monitor.observe(outputs=outputs)
    run = monitor.run
    assert {name: run.series(name)[0] for name in run.names if name.startswith("test")} == {
        "test/loss": 3,
        "test/loss/a": 1,
        "test/loss/b": 2,
        "test/bleu": 0.5,
        "test/kind/recall": 0.5,
        "test/size/mae": 1,
        "test/size/rmse": pytest.approx(3**0.5),
    }
    assert "system/pass_seconds/predict" in run.names


def test_log_goes_to_the_open_step_or_the_last_finished_one():
    with watch(classifier()[0]) as monitor:
        monitor.log({"before": True})
        for _ in monitor.batches(range(2)):
            monitor.log({"inside": np.float32(1)})
            monitor.step()
            monitor.log({"after": 1})
            monitor.log({"after": torch.tensor([2])})
    run = monitor.run
    assert run.series("before").to_dict() == {0: 1}
    assert run.series("inside").to_dict() == {1: 1, 2: 1}
    assert run.series("after").to_dict() == {1: 1.5, 2: 1.5}
    assert run.series("after", superseded=True).tolist() == [1, 2, 1, 2]


def test_log_cannot_overwrite_the_monitors_series():
    model, optimizer = classifier()
    with watch(model, optimizer) as monitor:
        with pytest.raises(ValueError, match="another name"):
            monitor.log({"learning_rate/0": 1})
        losses = train(monitor, model, optimizer, 1)
        with pytest.warns(MonitorWarning, match="loss/total"):
            monitor.log({"loss/total": 9, "train/accuracy": 9, "train/mine": 9})
        with monitor.validation():
            monitor.log({"loss": 9, "accuracy": 0.5})
            monitor.observe(1)
    run = monitor.run
    assert run.series("loss/total").tolist() == losses
    assert run.series("train/accuracy")[1] <= 1
    assert [run.series(n)[1] for n in ("train/mine", "validation/loss", "validation/accuracy")] == [
        *(9, 1, 0.5)
    ]


def test_epoch_numbers_continue_and_a_break_keeps_the_epoch():
    model, _ = classifier()
    numbers = []
    for epochs in (2, 5, range(7, 8)):
        with watch(model) as monitor:
            for epoch in monitor.epochs(epochs):
                numbers.append(epoch)
                monitor.step(epoch)
                if epoch == 3:
                    break
    assert numbers == [0, 1, 2, 3, 7]
    assert monitor.run.series("train_epoch/loss").tolist() == numbers


def test_batches_can_be_measured_and_iterated_again_and_never_reads_ahead():
    taken = []

    def source():
        for index in range(3):
            taken.append(index)
            yield index

    with watch(classifier()[0]) as monitor:
        loader = monitor.batches([4, 5])
        assert (len(loader), list(loader), list(loader), next(loader)) == (2, [4, 5], [4, 5], 4)
        assert [list(taken) for _ in monitor.batches(source())] == [[0], [0, 1], [0, 1, 2]]


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (RuntimeError("boom"), "failed"),
        (KeyboardInterrupt(), "interrupted"),
        (SystemExit(0), "finished"),
    ],
)
def test_an_exception_reaches_the_user_and_the_file_is_whole(error, status):
    model, optimizer = classifier()
    losses = []

    def loop():
        with watch(model, optimizer) as monitor:
            for _ in monitor.epochs(1):
                losses.extend(train(monitor, model, optimizer, 9))
                model(batches(1)[0][0])
                with monitor.validation():
                    monitor.observe(1)
                    raise error

    with pytest.raises(type(error)) as caught:
        loop()
    assert caught.value is error
    run = open_run("run.h5")
    assert (run.status, run.series("loss/total").tolist()) == (status, losses)
    assert not {"validation/loss", "train_epoch/loss"} & set(run.names)
    assert_no_hooks(optimizer)


def test_a_watched_model_pickles_and_copies():
    model, optimizer = classifier()
    before = pickle.dumps(model)
    with watch(model, optimizer, every=Every(tensors=1)) as monitor:
        assert pickle.dumps(model) == before
        twin, twin_optimizer = copy.deepcopy((model, optimizer))
        update(twin, twin_optimizer, *batches(1, size=5)[0])
        train(monitor, model, optimizer, 2)
        assert pickle.loads(pickle.dumps(optimizer)).defaults == optimizer.defaults
    assert monitor.run.stats("activations", "0")["count"].tolist() == [96, 96]


def test_learning_rates_may_be_named_and_changed_in_place():
    model, _ = classifier()
    rate = torch.tensor(0.5)
    groups = [{"params": model[0].parameters(), "name": "body"}, {"params": model[2].parameters()}]
    optimizer = torch.optim.SGD(groups, lr=rate)
    with watch(model, optimizer) as monitor:
        for x, y in batches(2):
            loss, _ = update(model, optimizer, x, y)
            rate.mul_(0.5)
            monitor.step(loss)
    run = monitor.run
    assert run.series("learning_rate/body").tolist() == [0.5, 0.25]
    assert run.series("learning_rate/1").tolist() == [0.5, 0.25]
    assert [p["group"] for p in run.info["model"]["parameters"]] == ["body", "body", "1", "1"]


def test_an_optimizer_without_a_rate_leaves_a_gap():
    class Rateless(torch.optim.Optimizer):
        def step(self):
            pass

    model, _ = classifier()
    optimizer = Rateless(model.parameters(), {"lr": None})
    with watch(model, optimizer) as monitor:
        train(monitor, model, optimizer, 2)
    assert [gap["what"] for gap in monitor.run.gaps] == ["learning_rate/0"]


def test_a_closed_monitor_warns_once_and_training_goes_on():
    model, optimizer = classifier()
    monitor = watch(model, optimizer)
    monitor.close()
    with pytest.warns(MonitorWarning, match="closed") as caught:
        done = [train(monitor, model, optimizer, 2) for _ in monitor.epochs(2)]
    assert (len(done), len(caught)) == (2, 1)
