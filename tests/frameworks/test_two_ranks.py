"""Both frameworks on two gloo ranks, started by torchrun."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from sklearn.metrics import confusion_matrix

import nbmonitor
from nbmonitor.lightning import MonitorCallback
from tests.frameworks.helpers import EVERY_STEP, assert_series
from tests.frameworks.huggingface_parts import classified, stacked
from tests.frameworks.lightning_parts import Classifier, examples, loader, trainer_with

TIME_OUT = 280


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The job's folder. One job serves all tests, as importing takes most of its time."""
    folder = tmp_path_factory.mktemp("job")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--master-addr=127.0.0.1", f"--master-port={port}", "-m", "tests.frameworks.two_ranks"),
    ]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    with (folder / "output.txt").open("w") as output:
        process = psutil.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=subprocess.STDOUT
        )
        try:
            code = process.wait(TIME_OUT)
        except BaseException:
            for own in (*process.children(recursive=True), process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    own.kill()
            raise
    printed = (folder / "output.txt").read_text()
    assert code == 0, printed
    assert "MonitorWarning" not in printed
    return folder


def test_lightning_records_what_one_process_with_all_the_data_would(job):
    callback, model = MonitorCallback(every=EVERY_STEP), Classifier()
    trainer = trainer_with(callback, accumulate_grad_batches=2)
    trainer.fit(model, loader(32), loader(16, seed=1))
    trainer.test(model, loader(16, seed=2), verbose=False)

    # A listener on rank 1 has stopped both ranks after two of their three epochs.
    run = nbmonitor.open_run(job / "lightning.h5")
    for name in (
        *("loss/total", "learning_rate/0", "gradient_norm/total", "train/accuracy"),
        *("validation/loss", "validation/f1", "test/loss", "test/accuracy"),
    ):
        expected = callback.run.series(name)
        assert_series(run, name, expected.to_numpy(), expected.index.tolist())
    assert run.series("system/total_examples").iloc[-1] == 64
    assert (run.status, run.gaps) == ("finished", [])


@pytest.mark.parametrize(("name", "count"), [("test_odd", 13), ("test_small", 3)])
def test_the_repeats_of_lightnings_sampler_count_once(job, name, count):
    run, whole = nbmonitor.open_run(job / "padded.h5"), Classifier().scored(examples(count))
    assert_series(run, f"{name}/loss", [whole["loss"].item()], [0])
    expected = confusion_matrix(whole["targets"], whole["logits"].argmax(1), labels=range(3))
    assert run.confusion_matrix(name).to_numpy().tolist() == expected.tolist()


def test_rank_0_can_watch_alone(job):
    run = nbmonitor.open_run(job / "alone.h5")
    assert (run.info["last_step"], run.series("system/total_examples").iloc[-1]) == (6, 48)


def test_the_trainer_records_its_own_log_and_counts_each_example_once(job):
    run = nbmonitor.open_run(job / "huggingface.h5")
    facts = json.loads((job / "huggingface.json").read_text())
    assert_series(run, "loss/total", facts["loss"])
    assert_series(run, "gradient_norm/total", np.minimum(facts["grad_norm"], 1))
    assert_series(run, "validation/loss", facts["eval_loss"], [2, 4])
    expected = confusion_matrix(stacked(classified(21, seed=1))["labels"], facts["predicted"])
    assert run.confusion_matrix().to_numpy().tolist() == expected.tolist()
    assert len(run.info["ranks"]) == 2
    assert (run.status, run.gaps) == ("finished", [])
