"""Evaluation passes on three gloo ranks, against scikit-learn on the whole data."""

import json

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

from nbmonitor import open_run
from tests.distributed import passes_job as job
from tests.distributed.test_torchrun import torchrun


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("passes")
    torchrun(job.__file__, folder, ranks=job.RANKS)
    return folder


@pytest.fixture(scope="module")
def results(folder):
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(job.RANKS)]


def log_loss(outputs, targets):
    return metrics.log_loss(targets, softmax(outputs, 1), labels=range(3))


def assert_scores(run, name, steps, outputs, targets):
    outputs, targets = outputs.numpy().reshape(-1, 3), targets.numpy().ravel()
    predicted = outputs.argmax(1)
    expected = {
        "loss": log_loss(outputs, targets),
        "accuracy": metrics.accuracy_score(targets, predicted),
        "f1": metrics.f1_score(targets, predicted, average="macro"),
    }
    for quantity, value in expected.items():
        points = run.series(f"{name}/{quantity}").to_dict()
        assert points == pytest.approx(dict.fromkeys(steps, value)), quantity
    for step in steps:
        matrix = metrics.confusion_matrix(targets, predicted, labels=range(3))
        np.testing.assert_array_equal(run.confusion_matrix(name, step), matrix)


def labels(run):
    return [
        (each["about"], each["text"]) for each in run.labels if "activation" not in each["about"]
    ]


@pytest.mark.parametrize("name", job.PASSES)
def test_each_example_counts_once(folder, name):
    assert_scores(open_run(folder / "passes.h5"), name, [1, 2], *job.examples(*job.PASSES[name][2]))


@pytest.mark.parametrize(
    "name",
    ["plain", "joined", "in_parts", "softmax", "gathered", "shard_late", "fewer_than_ranks"]
    + [name for name in job.PASSES if name.startswith("accelerate")],
)
def test_the_hardest_examples_have_their_positions_in_the_data_set(folder, name):
    outputs, targets = job.examples(*job.PASSES[name][2])
    losses = -np.log(softmax(outputs.numpy(), 1))[np.arange(len(targets)), targets]
    table = open_run(folder / "passes.h5").hardest(name)
    assert table.position.tolist() == np.argsort(-losses).tolist()
    assert table.attrs == {"step": 2, "examples": len(targets), "passes": 2}


def test_shards_made_by_hand_follow_each_other(folder):
    table = open_run(folder / "passes.h5").hardest("by_hand").sort_values("position")
    order = [at for rank in range(job.RANKS) for at in range(rank, 13, job.RANKS)]
    assert table.position.tolist() == [*range(13)]
    assert table.target.tolist() == job.examples(13)[1][order].tolist()
    assert table["rank"].tolist() == [at % job.RANKS for at in order]


@pytest.mark.parametrize(("phase", "count"), [("validation", 40), ("train_epoch", 60)])
def test_ranking_metrics_are_over_all_ranks(folder, phase, count):
    run, (outputs, targets) = open_run(folder / "ranked.h5"), job.examples(count)
    shares = softmax(outputs.numpy(), 1)
    expected = [
        metrics.roc_auc_score(targets, shares, multi_class="ovr"),
        metrics.average_precision_score(np.eye(3)[targets], shares),
        metrics.top_k_accuracy_score(targets, shares, k=2),
        np.exp(log_loss(outputs, targets)),
    ]
    for name, value in zip(job.RANKED, expected, strict=True):
        assert run.series(f"{phase}/{name}").tolist() == pytest.approx([value] * 2), name
    table = run.hardest()
    assert sorted(table.metadata) == sorted(job.examples(40)[0][:, 0].tolist())
    assert table.always_wrong.tolist() == (table.target != table.prediction).tolist()
    assert (table.attrs["passes"], run.gaps) == (2, [])


def test_only_a_pass_that_some_ranks_skip_is_labelled(folder, results):
    run = open_run(folder / "passes.h5")
    assert sorted(labels(run)) == [
        ("rank_0", "rank 0 only"),
        *(("rank_2", f"at step {step}: rank 2 only") for step in (1, 2)),
        *(("two_ranks", f"at step {step}: ranks 0, 1 only") for step in (1, 2)),
    ]
    assert (run.gaps, [rank["every_pass"]["warnings"] for rank in results]) == ([], [[]] * 3)


def test_a_shards_own_value_is_never_recorded(folder):
    assert open_run(folder / "passes.h5").series("shard_late/loss", superseded=True).empty


@pytest.mark.parametrize("name", ["by_sampler", "by_loader"])
def test_dropped_examples_leave_no_padding(folder, name):
    first = (each[:12] for each in job.examples(13))
    assert_scores(open_run(folder / "dropped.h5"), name, [0], *first)


def test_regression(folder):
    run, (outputs, targets) = open_run(folder / "regression.h5"), job.numbers(13)
    expected = {"loss": metrics.mean_squared_error, "r2": metrics.r2_score}
    for name, function in expected.items():
        assert run.series(f"validation/{name}")[0] == pytest.approx(function(targets, outputs))


@pytest.mark.parametrize("case", ["time", "classes"])
def test_time_first_sequences(folder, case):
    assert_scores(open_run(folder / f"{case}.h5"), "validation", [0], *job.examples(22, 7))


@pytest.mark.parametrize("name", job.VIEWS)
def test_several_views_of_each_example(folder, name):
    assert_scores(open_run(folder / "views.h5"), name, [0], *map(job.VIEWS[name], job.examples(22)))


@pytest.mark.parametrize("case", ["worker", "reordered"])
def test_no_row_is_dropped_where_nothing_shows_the_repeats(folder, case):
    run, drawn = open_run(folder / f"{case}.h5"), [*range(13), 0, 1]
    assert_scores(run, "validation", [0], *(each[drawn] for each in job.examples(13, 4)))
    assert labels(run) == [("validation", "loss and metrics with the sampler's repeats")]


def test_named_losses_of_a_head(folder):
    run, (outputs, targets) = open_run(folder / "named.h5"), (x.numpy() for x in job.examples(13))
    entropy, score = log_loss(outputs, targets), -outputs[range(13), targets].mean()
    got = [run.series(f"validation/loss{term}")[0] for term in ("/entropy", "/score", "")]
    assert got == pytest.approx([entropy, score, entropy + score])


def test_an_unknown_loss_weighs_its_padded_batch_by_the_real_examples(folder):
    outputs, targets = job.numbers(13)
    losses = (outputs - targets).pow(4).numpy()
    # Examples 10 and 11 share their batches with the repeats of 0 and 1.
    losses[10:12] = (losses[10:12] + losses[:2]) / 2
    run = open_run(folder / "regression.h5")
    assert run.series("unusual/loss")[0] == pytest.approx(losses.mean())
    assert labels(run) == [("unusual", "loss with the sampler's repeats")]


def test_logged_values_are_over_all_ranks(folder):
    run = open_run(folder / "regression.h5")
    assert (run.series("unusual/rank")[0], run.series("unusual/reduced")[0]) == (1, 0.1)


def test_a_pass_on_rank_0_alone_never_waits(folder, results):
    run = open_run(folder / "alone.h5")
    assert results[0]["never_waits"] == {"value": 0, "warnings": []}
    assert [run.confusion_matrix(step=step).values.sum() for step in (1, 2)] == [13, 5]
    assert labels(run) == [("validation", "rank 0 only")]


def test_every_ranks_listener_hears_the_whole_result_as_the_pass_ends(results):
    expected = pytest.approx([log_loss(*(each.numpy() for each in job.examples(13)))] * 2)
    assert [rank["listeners"]["value"] for rank in results] == [expected] * 3


@pytest.mark.parametrize("case", ["raises", "closes"])
def test_a_rank_that_leaves_its_pass_costs_only_its_own_part(folder, case):
    run = open_run(folder / f"{case}.h5")
    assert_scores(run, "validation", [1], *job.examples(13))
    assert labels(run) == [("validation", "at step 1: ranks 0, 1 only")]


@pytest.mark.parametrize(
    ("case", "steps"), [("uneven", [2, 4]), ("pieces", [0]), ("behind", [2, 3])]
)
def test_uneven_steps_large_parts_and_ranks_far_behind(folder, case, steps):
    assert_scores(open_run(folder / f"{case}.h5"), "validation", steps, *job.examples(13))
