"""Two gloo ranks on 127.0.0.1, started by torchrun."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from nbmonitor import open_run
from tests.distributed import job

ROOT = Path(__file__).parents[2]
TIME_OUT = 240


def torchrun(script, folder, *arguments, ranks=2):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    loopback = next(n for n, a in psutil.net_if_addrs().items() if "127.0.0.1" in str(a))
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", str(script), *arguments]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, cwd=folder, env=environment) as launcher:
        try:
            assert launcher.wait(TIME_OUT) == 0
        finally:
            # On SIGTERM torchrun ends its workers.
            launcher.terminate()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    torchrun(job.__file__, folder)
    job.train("single", folder / "single.h5")
    return folder


@pytest.fixture(scope="module")
def results(folder):
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("how", ["ddp", "fsdp", "hsdp"])
def test_the_run_equals_the_single_process_one(folder, results, how):
    for rank in results:
        assert rank[how] == {"value": rank[f"{how} unwatched"]["value"], "warnings": []}
    run, single = open_run(folder / f"{how}.h5"), open_run(folder / "single.h5")
    assert (run.status, run.gaps) == ("finished", [])
    for name in single.names:
        if not name.startswith(("system/", "local/")):
            assert run.series(name).to_dict() == pytest.approx(single.series(name).to_dict()), name
    assert run.series("system/total_examples")[6] == 48
    assert run.confusion_matrix().equals(single.confusion_matrix())
    for kind in ("parameters", "gradients", "updates"):
        assert run.tensor_names(kind) == single.tensor_names(kind)
        for name in single.tensor_names(kind):
            assert run.stats(kind, name).index.tolist() == [1, 2, 4, 6]
            np.testing.assert_allclose(run.stats(kind, name), single.stats(kind, name), atol=1e-12)
            expected = single.histograms(kind, name).counts
            if (run.stats(kind, name)["count"] == 1).all():
                # A lone value lies on the middle edge, so its last bit decides its bin.
                bins = expected.shape[1]
                expected = [np.histogram(value, bins)[0] for value in run.stats(kind, name)["min"]]
            np.testing.assert_array_equal(run.histograms(kind, name).counts, expected)


def test_what_is_local_is_labelled(folder):
    run = open_run(folder / "ddp.h5")
    local = {label["about"] for label in run.labels if label["text"] == "rank 0 only"}
    assert local == {"local", "activations", "activation_gradients"}
    assert run.confusion_matrix("local").values.sum() == 8


def test_ranks_agree_on_automatic_samples_and_a_straggler_shows(folder, results):
    run = open_run(folder / "auto.h5")
    assert [rank["auto"]["warnings"] for rank in results] == [[], []]
    assert run.stats("updates", "0.weight").index.tolist() == [1, 2, 5, 10, 20]
    assert [rank["process_id"] for rank in run.info["ranks"]] == [r["process_id"] for r in results]
    waits = [run.series(f"system/rank/{rank}/data_wait_fraction") for rank in range(2)]
    assert waits[1].index.tolist() == [1, 6, 12, 18, 24]
    assert waits[1].sum() > waits[0].sum()
    assert run.series("system/rank/1/examples_per_second").min() > 0
    assert run.series("system/rank/1/process_bytes").min() > 0


def test_one_ranks_stop_stops_both(folder):
    assert open_run(folder / "stop.h5").info["last_step"] == 6


def test_ordinary_steps_add_no_collective(results):
    occasions = results[0]["meetings"]["value"]
    assert [occasion for occasion in occasions if occasion.startswith("step")] == ["step 1"]
    # Three are those of `watch`.
    assert len(occasions) == 6


def test_rank_0_can_watch_alone(folder, results):
    assert results[0]["alone"] == {"value": results[0]["ddp"]["value"], "warnings": []}
    assert open_run(folder / "alone.h5").series("system/total_examples")[6] == 24
    assert "every rank must call watch" in results[0]["alone sharded"]["warnings"][0]
    assert open_run(folder / "shard.h5").tensor_names("parameters") == []


@pytest.mark.parametrize(("case", "reason"), [("broken", "no luck"), ("early", "did not answer")])
def test_trouble_in_one_ranks_monitor_leaves_training_as_it_was(folder, results, case, reason):
    for rank in results:
        assert rank[case]["value"] == rank["fsdp unwatched"]["value"]
    run = open_run(folder / f"{case}.h5")
    assert run.series("loss/total").index.tolist() == [1, 2, 3, 4, 5, 6]
    assert any(reason in gap["reason"] for gap in run.gaps)


def test_uneven_inputs_do_not_hang(folder, results):
    assert "join()" in results[0]["uneven"]["warnings"][0]
    assert open_run(folder / "uneven.h5").series("loss/total").index.tolist() == [1, 2]


def test_a_monitor_that_is_never_closed_gets_every_ranks_last_steps(folder):
    run = open_run(folder / "unclosed.h5")
    assert (run.status, run.series("loss/total").tolist()) == ("finished", [0.5] * 3)


@pytest.mark.parametrize(
    ("name", "status", "error"),
    [
        ("all fail", "failed", "FloatingPointError: the loss is NaN"),
        ("rank 0 fails", "failed", "FloatingPointError: the loss is NaN"),
        ("rank 1 fails", "failed", "RankError: rank 1: FloatingPointError: the loss is NaN"),
        ("killed", "killed", None),
    ],
)
def test_after_an_exception_every_step_has_the_loss_of_all_ranks(folder, name, status, error):
    run = open_run(folder / f"{name}.h5")
    np.testing.assert_equal(run.series("loss/total").tolist(), [*np.arange(1.5, 7), np.nan])
    assert (run.status, run.info["error"]) == (status, error)
    assert not [label for label in run.labels if label["about"] == "loss"]


def test_a_step_that_a_failed_rank_never_made_keeps_the_others_loss(folder):
    run = open_run(folder / "goes on.h5")
    assert run.series("loss/total")[[6, 8]].tolist() == [6.5, 8]
    assert [label["text"] for label in run.labels if label["about"] == "loss"] == [
        "steps 8 to 8: only the ranks that got so far"
    ]


def test_a_refused_file_raises_on_every_rank(results):
    assert all("needs a new path" in rank["refused"]["value"] for rank in results)


def test_the_example(tmp_path):
    torchrun(ROOT / "examples" / "torchrun_digits.py", tmp_path, "--epochs=5", "--fsdp")
    run = open_run(tmp_path / "runs" / "torchrun.h5")
    assert run.confusion_matrix().values.sum() == 397
    assert run.series("validation/accuracy").iloc[-1] > 0.7
    # The last point is the one taken at close.
    assert (run.series("system/run_seconds").diff().iloc[1:-1] > 0.3).all()
