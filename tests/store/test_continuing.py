"""Modes, resumes and re-run cells, through `watch`."""

import contextlib
import copy
import gc
import os
import shutil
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
    assert run.histograms("parameters", "0.weight").bins.tolist() == [64] * 3 + [8] * 4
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


@pytest.mark.parametrize("width", [4, 100], ids=["read", "copied"])
@pytest.mark.parametrize("path", ["run.h5", None])
@pytest.mark.parametrize("change", [None, "reloaded", "through .data", "a new layer"])
def test_a_script_that_never_closes_continues_unless_the_weights_were_changed(width, path, change):
    training = Training(width=width)
    training.model[2].bias.requires_grad_(width == 4)
    first = training.watch(path)
    training.train(first, 3)
    if change == "through .data":
        for parameter in training.model.parameters():
            parameter.data.normal_()
    elif change == "reloaded":
        training.model.load_state_dict(copy.deepcopy(training.model.state_dict()))
    elif change:
        training.model[2] = torch.nn.Linear(width, 2)
        training.optimizer = torch.optim.SGD(training.model.parameters(), lr=0.01)
    second = training.session(2, path)
    assert losses(second.path) == training.losses[0 if change in (None, "reloaded") else 3 :]


@pytest.mark.parametrize("fault", ["no update", "an error before the first step"])
def test_a_seeded_script_that_is_fixed_starts_afresh(fault, capsys):
    broken = Training()
    with contextlib.suppress(ZeroDivisionError), broken.watch() as monitor:
        monitor.step(1.0 if fault == "no update" else 1 / 0)
    fixed = Training()
    fixed.session(2)
    assert (losses(), len(open_run("run.h5").info["sessions"])) == (fixed.losses, 1)
    assert "never moved these weights, so it is now run.1.h5" in capsys.readouterr().out


def trained_past_its_best(*, validates, closed=True, path="run.h5"):
    training = Training()
    monitor = training.watch(path, config={"lr": 0.05})
    for epoch in range(3):
        training.train(monitor, 2)
        if validates:
            run_pass(training, monitor, "validation")
        if epoch == 1:
            best = copy.deepcopy(training.model.state_dict())
    if closed:
        monitor.close()
    return training, best, monitor.path


def run_pass(training, monitor, name):
    with monitor.validation(name), torch.no_grad():
        outputs = training.model(training.x)
        loss = torch.nn.functional.cross_entropy(outputs, training.y)
        monitor.observe(loss, outputs=outputs, targets=training.y)
    return loss.item()


@pytest.mark.parametrize(
    ("validates", "closed", "rebuilt", "path", "with_optimizer"),
    [
        (False, True, False, "run.h5", True),
        (False, False, False, "run.h5", False),
        (True, False, False, "run.h5", True),
        (True, True, True, "run.h5", True),
        (False, True, False, None, False),
        (False, True, True, "run.h5", False),
    ],
)
def test_a_test_pass_with_the_best_weights_joins_its_run(
    validates, closed, rebuilt, path, with_optimizer, capsys
):
    training, best, file = trained_past_its_best(validates=validates, closed=closed, path=path)
    tester = Training() if rebuilt else training
    tester.model.load_state_dict(best)
    optimizer = tester.optimizer if with_optimizer else None
    with nbmonitor.watch(tester.model, optimizer, path, show=False) as monitor:
        loss = run_pass(tester, monitor, "test")
        monitor.log({"bleu": 0.5})
        assert monitor.run.series("test/loss").to_dict() == {6: loss}
    run = open_run(file)
    assert (losses(file), run.series("bleu").to_dict()) == (training.losses, {6: 0.5})
    assert (run.status, run.info["config"]) == ("finished", {"lr": 0.05})
    assert run.confusion_matrix("test").attrs["step"] == 6
    whose = "the weights of step 4" if validates else "weights loaded after training"
    assert {"about": "test", "text": f"at step 6: {whose}", "step": 6} in run.labels
    assert (os.listdir(file.parent), capsys.readouterr().out) == ([file.name], "")


@pytest.mark.parametrize("looks_first", [False, True])
def test_a_baseline_pass_before_new_training_leaves_the_earlier_run_alone(looks_first):
    training, _, _ = trained_past_its_best(validates=True)
    earlier = open_run("run.h5").to_pandas()
    training.model[0].reset_parameters()
    with training.watch(every=Every(tensors=1)) as monitor:
        baseline = run_pass(training, monitor, "validation")
        if looks_first:
            assert monitor.run.series("validation/loss").to_dict() == {0: baseline}
        training.train(monitor, 2)
    run = open_run("run.h5")
    assert run.series("validation/loss").to_dict() == {0: baseline}
    assert losses() == training.losses[6:]
    assert list(run.stats("activations", "0").index) == [1, 2]
    assert open_run("run.1.h5").to_pandas().equals(earlier)


def test_a_stranger_that_only_runs_a_pass_gets_a_run_of_its_own():
    trained_past_its_best(validates=True)
    stranger = Training(seed=1)
    with stranger.watch() as monitor:
        run_pass(stranger, monitor, "test")
    assert "test/loss" in set(monitor.run.names) - set(open_run("run.1.h5").names)


def test_a_second_test_pass_with_other_weights_stays_in_the_run():
    training, best, _ = trained_past_its_best(validates=False)
    for _ in range(2):
        with training.watch() as monitor:
            loss = run_pass(training, monitor, "test")
            assert monitor.run.series("test/loss").to_dict() == {6: loss}
        training.model.load_state_dict(best)
    assert (os.listdir(), monitor.run.info["config"]) == (["run.h5"], {"lr": 0.05})


def test_evaluating_a_run_that_failed_does_not_finish_it():
    training = Training()
    with contextlib.suppress(KeyError), training.watch() as monitor:
        training.train(monitor, 2)
        raise KeyError("mine")
    with training.watch() as monitor:
        run_pass(training, monitor, "test")
    assert (monitor.run.status, monitor.run.info["error"]) == ("failed", "KeyError: 'mine'")
    assert training.session(1).run.status == "finished"


@pytest.mark.parametrize(
    "how",
    [
        *("copied", "hard links", "moved", "from a folder in the copy", "from above, by a script"),
        *("without runs", "without runs, inside it", "without runs, by path", "runs were a link"),
    ],
)
def test_resuming_in_a_copy_of_a_project_leaves_the_original_alone(how, tmp_path, monkeypatch):
    original, first = tmp_path / "original", Training()
    project = original / "copy" if "inside" in how else tmp_path / "deep" / "copy"
    for name in ("original/notebooks", "original/data", "original/venv", "original/logs", "disk"):
        (tmp_path / name).mkdir(parents=True)
    os.chdir(original)
    if "a link" in how:
        os.symlink(tmp_path / "disk", "runs")
    with first.watch("runs/a.h5") as monitor:
        first.train(monitor, 2)
        torch.save(monitor.state_dict(), "checkpoint.pt")
        first.train(monitor, 3)
    before = monitor.path.read_bytes()
    left_out = shutil.ignore_patterns("data", "venv", "logs", "runs" * ("without" in how))
    copier = os.link if how == "hard links" else shutil.copy
    shutil.copytree(original, project, ignore=left_out, copy_function=copier)
    os.chdir(tmp_path if "above" in how else project / ("notebooks" * ("folder" in how)))
    monkeypatch.setattr("__main__.__file__", str(project / "train.py"), raising=False)
    if how == "moved":
        shutil.rmtree(original)
    second, path = Training(), "runs/a.h5" if "by path" in how else None
    resumed = second.session(1, path, resume=torch.load(project / "checkpoint.pt"))
    assert resumed.path == project / "runs" / "a.h5"
    assert losses(resumed.path) == first.losses[:2] + second.losses
    assert how == "moved" or monitor.path.read_bytes() == before


@pytest.mark.parametrize("folder", ["project/notebooks", "unrelated", "."])
def test_resuming_from_another_folder_continues_the_same_file(folder, tmp_path):
    for name in ("project/notebooks", "project/data", "unrelated"):
        (tmp_path / name).mkdir(parents=True)
    monitor = Training().session(2, "project/runs/a.h5")
    os.chdir(folder)
    assert Training().session(1, None, resume=monitor.state_dict()).path == monitor.path


@pytest.mark.skipif(os.name == "nt", reason="symbolic links need a privilege")
def test_a_path_is_settled_once(tmp_path):
    for name in ("disk/first", "disk/second"):
        (tmp_path / name).mkdir(parents=True)
    os.symlink(tmp_path / "disk" / "first", "latest")
    training = Training()
    with training.watch("latest/run.h5") as monitor:
        training.train(monitor, 2)
        run = open_run("latest/run.h5")
        os.unlink("latest")
        os.symlink(tmp_path / "disk" / "second", "latest")
        training.train(monitor, 2)
    assert monitor.path == tmp_path / "disk" / "first" / "run.h5"
    assert [each.series("loss/total").tolist() for each in (run, monitor.run)] == [
        training.losses
    ] * 2
    assert Training().session(1, "latest/../up.h5").path == tmp_path / "disk" / "up.h5"


def test_a_suffix_may_have_any_letter_case():
    for seed in range(2):
        Training(seed).session(1, "RUN.H5")
    assert sorted(os.listdir()) == ["RUN.1.H5", "RUN.H5"]
    assert sorted(nbmonitor.compare(".").to_pandas().index) == ["RUN", "RUN.1"]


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
