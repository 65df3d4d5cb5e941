"""Modes, resumes and re-run cells, through `watch`."""

import gc
import os
import threading

import psutil
import pytest
import torch

import nbmonitor
from nbmonitor import Every, open_run
from tests.store.helpers import run_python
from tests.store.training import Training


def losses(path="run.h5"):
    series = open_run(path).series("loss/total")
    assert list(series.index) == list(range(1, len(series) + 1))
    return series.tolist()


@pytest.mark.parametrize("mode", ["auto", "append", "create_or_append", "create_append_nocheck"])
def test_running_the_training_cell_again_extends_the_run(mode):
    training = Training()
    training.session(5, mode="create")
    training.session(4, mode=mode, bins=8, every=Every(tensors=1))
    assert losses() == training.losses
    run = open_run("run.h5")
    assert run.to_pandas()["epoch"].tolist() == [0] * 5 + [1] * 4
    assert run.series("system/total_examples").iloc[-1] == 9 * 8
    assert run.histograms("parameters", "0.weight").bins.tolist() == [64, 8, 8, 8, 8]
    assert (run.status, len(run.info["sessions"])) == ("finished", 2)
    assert os.listdir() == ["run.h5"]


@pytest.mark.parametrize("closed", [True, False])
@pytest.mark.parametrize("reset_in_place", [True, False])
def test_running_from_the_models_definition_starts_afresh(capsys, closed, reset_in_place):
    first = Training()
    monitor = first.watch()
    first.train(monitor, 3)
    if closed:
        monitor.close()
    earlier, second = list(first.losses), first if reset_in_place else Training()
    second.model[0].reset_parameters()
    second.session(2)
    assert (losses("run.1.h5"), losses()) == (earlier, second.losses[-2:])
    (line,) = capsys.readouterr().out.splitlines()
    assert "run.1.h5" in line


def test_the_modes_that_refuse():
    with pytest.raises(FileNotFoundError, match="append"):
        Training().watch(mode="append")
    Training().session(2, mode="create_or_append")
    with pytest.raises(FileExistsError, match="create"):
        Training().watch(mode="create")
    for mode in ("append", "create_or_append"):
        with pytest.raises(nbmonitor.ModelMismatchError, match="3 parameters differ"):
            Training(width=5).watch(mode=mode)
    Training(width=5).session(2, mode="create_append_nocheck")
    assert len(losses()) == 4


def test_without_a_path_a_model_keeps_to_its_file():
    training = Training()
    paths = [training.session(2, None).path, training.session(2, None).path]
    assert paths[0] == paths[1] != Training().session(1, None).path
    assert losses(paths[0]) == training.losses
    assert len(os.listdir("runs")) == 2


@pytest.mark.parametrize("by_number", [False, True])
def test_resuming_from_a_checkpoint(by_number):
    first = Training()
    with first.watch(every=Every(tensors=2)) as monitor:
        for epoch in monitor.epochs(3):
            first.train(monitor, 4)
            if epoch == 0:
                state = {"model": first.model.state_dict(), "monitor": monitor.state_dict()}
                torch.save(state, "checkpoint.pt")
                assert losses() == first.losses, "the file is never behind a checkpoint"

    second, checkpoint = Training(seed=1), torch.load("checkpoint.pt", weights_only=True)
    second.model.load_state_dict(checkpoint["model"])
    where = {"path": "run.h5", "resume": 4} if by_number else {"path": None}
    second.session(3, **{"resume": checkpoint["monitor"], **where}, every=Every(tensors=2))

    run = open_run("run.h5")
    assert losses() == first.losses[:4] + second.losses
    assert run.to_pandas()["epoch"].tolist() == [0] * 4 + [1] * 3
    assert run.series("system/total_examples").iloc[-1] == 7 * 8
    assert run.series("loss/total", superseded=True).tolist() == first.losses[4:]
    assert list(run.stats("gradients", "0.bias", superseded=True).index) == [6, 8, 10, 12]
    assert list(run.stats("gradients", "0.bias").index[:3]) == [1, 2, 4]
    assert run.stats("gradients", "0.bias").index[-1] == 6


def test_a_checkpoint_never_resumes_another_run():
    state = Training().session(3).state_dict()
    other = Training(seed=1)
    other.session(5)
    with pytest.raises(nbmonitor.RunFileError, match=r"run\.1\.h5"):
        Training().watch(resume=state)
    assert losses() == other.losses
    Training().session(1, "run.1.h5", resume=state)
    assert len(losses("run.1.h5")) == 4


def hook_count(training):
    owners = [*training.model.modules(), *training.model.parameters(), training.optimizer]
    names = [(owner, name) for owner in owners for name in dir(owner) if name.endswith("_hooks")]
    hooks = [getattr(owner, name) for owner, name in names]
    return len(gc.callbacks) + sum(len(found) for found in hooks if isinstance(found, dict))


@pytest.mark.parametrize("same_model", [True, False])
def test_re_running_a_cell_without_closing_leaks_nothing(same_model):
    def resources():
        return hook_count(training), threading.active_count(), len(psutil.Process().open_files())

    training = Training()
    training.session(1, "warm-up.h5")
    idle, while_open = resources(), set()
    for _ in range(8):
        training = training if same_model else Training()
        monitor = training.watch(mode="create_or_append", every=Every(tensors=1))
        training.train(monitor, 2)
        while_open.add(resources())
    monitor.close()
    assert len(while_open) == 1
    assert resources() == idle != while_open.pop()
    assert len(losses()) == 16


def test_notebook_cells_without_with_continue_until_the_model_is_new():
    run_python("""
        from IPython import InteractiveShell
        from tests.store.training import Training
        shell = InteractiveShell.instance(user_ns={"Training": Training})
        define = "training = Training()"
        train = "monitor = training.watch(); training.train(monitor, 2)"
        for cell in (define, train, train, "1 + 1", train, define, train):
            shell.run_cell(cell).raise_error()
    """)
    assert (len(losses("run.1.h5")), len(losses())) == (6, 2)
    assert open_run("run.1.h5").status == open_run("run.h5").status == "finished"
