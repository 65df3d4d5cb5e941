"""How the Trainer's callback begins, continues and ends a run."""

import gc
import pickle
import weakref
from pathlib import Path

import pytest
from transformers import Trainer, TrainerCallback

import nbmonitor
from nbmonitor.huggingface import MonitorCallback
from nbmonitor.store.reader import RunReader
from tests.frameworks.helpers import Diary, assert_nothing_left, assert_series, epochs_of
from tests.frameworks.huggingface_parts import bert, classified, logged, trainer_with

HELD_OUT = {"eval_dataset": classified(13, seed=1)}
SAVING = {"save_strategy": "steps", "save_steps": 7}


@pytest.mark.parametrize(("path", "restore"), [("run.h5", False), (None, True)])
def test_a_checkpoint_continues_the_run_from_its_step(path, restore):
    first = MonitorCallback(path)
    trainer_with(bert(), classified(), first, **SAVING).train()
    before = first.run.series("loss/total")

    diary = Diary()
    second = MonitorCallback(path, listeners=[diary])
    settings = {"restore_callback_states_from_checkpoint": restore, "num_train_epochs": 3}
    trainer = trainer_with(bert(), classified(), second, **settings)
    trainer.train(resume_from_checkpoint="saved/checkpoint-7")

    run = second.run
    assert run.path == first.run.path
    assert_series(run, "loss/total", logged(trainer, "loss"))
    assert run.series("loss/total", superseded=True).loc[8:].equals(before.loc[8:])
    assert epochs_of(run) == [0] * 5 + [1] * 5 + [2] * 5
    assert diary.events == [("epoch", 1, 10), ("epoch", 2, 15)]
    assert any("epoch 1 covers only" in label["text"] for label in run.labels)
    assert not run.gaps


def test_steps_line_up_without_the_checkpoints_run():
    trainer_with(bert(), classified(), MonitorCallback("run.h5"), **SAVING).train()
    Path("run.h5").unlink()
    callback = MonitorCallback("run.h5")
    trainer_with(bert(), classified(), callback).train(resume_from_checkpoint="saved/checkpoint-7")
    assert callback.run.series("loss/total").index.tolist() == [8, 9, 10]


def test_evaluating_and_training_again_make_one_run():
    callback, model = MonitorCallback(), bert()
    trainer = trainer_with(model, classified(), callback, num_train_epochs=1, given=HELD_OUT)
    losses = [trainer.evaluate()["eval_loss"]]
    for _ in range(2):
        trainer.train()
        losses.append(trainer.evaluate()["eval_loss"])
    several = trainer.evaluate({"near": classified(9, seed=2), "far": classified(9, seed=3)})
    trainer.evaluate(classified(), metric_key_prefix="train")
    trainer.predict([{"input_ids": example["input_ids"]} for example in classified(9)])

    run = callback.run
    assert len(list(Path("runs").glob("*.h5"))) == 1
    assert epochs_of(run) == [0] * 5 + [1] * 5
    assert_series(run, "validation/loss", losses, [0, 5, 10])
    for name in ("near", "far"):
        assert_series(run, f"validation_{name}/loss", [several[f"eval_{name}_loss"]], [10])
    assert {"evaluation_train/accuracy", "system/pass_seconds/test"} <= set(run.names)
    assert (run.status, run.gaps) == ("finished", [])
    assert run.info["model"]["optimizers"]
    assert RunReader(run.path).latest("progress").data["fraction"] == 1
    assert_nothing_left(model)


def test_an_evaluation_of_the_best_model_says_whose_weights_it_had():
    callback = MonitorCallback()
    settings = {"eval_strategy": "epoch", "save_strategy": "epoch", "greater_is_better": True}
    trainer = trainer_with(
        bert(),
        classified(),
        callback,
        load_best_model_at_end=True,
        **settings,
        given={"eval_dataset": classified()},
    )
    trainer.train()
    trainer.evaluate(metric_key_prefix="test")
    assert trainer.state.best_global_step == 5
    assert callback.run.series("test/loss")[10] == callback.run.series("validation/loss")[5]
    assert callback.run.labels[-1]["text"] == "at step 10: the weights of step 5"


def test_a_callback_can_be_added_and_removed_later():
    callback = MonitorCallback()
    trainer = trainer_with(bert(), classified(), given=HELD_OUT, num_train_epochs=1)
    trainer.add_callback(callback)
    first = trainer.evaluate()["eval_loss"]
    trainer.train()
    trainer.remove_callback(callback)
    trainer.train()
    trainer.evaluate()
    assert_series(callback.run, "validation/loss", [first], [0])
    assert callback.run.info["last_step"] == 5


@pytest.mark.parametrize(
    ("error", "event", "added_later", "status"),
    [
        (RuntimeError("broken"), "on_step_begin", False, "failed"),
        (RuntimeError("broken"), "on_prediction_step", False, "failed"),
        (KeyboardInterrupt(), "forward", False, "interrupted"),
        (KeyboardInterrupt(), "on_pre_optimizer_step", True, "interrupted"),
    ],
)
def test_an_error_closes_the_run(error, event, added_later, status):
    def fail(*_, **__):
        if trainer.state.global_step == 5:
            raise error

    callback, model = MonitorCallback(every=nbmonitor.Every(tensors=1)), bert()
    failing = type("Failing", (TrainerCallback,), {event: fail})
    callbacks = [failing] if added_later else [failing, callback]
    trainer = trainer_with(model, classified(), *callbacks, given=HELD_OUT, eval_strategy="epoch")
    if added_later:
        trainer.add_callback(callback)
    hook = model.classifier.register_forward_hook(
        lambda module, *_: fail() if event == "forward" and module.training else None
    )
    with hook, pytest.raises(type(error)):
        trainer.train()

    assert_nothing_left(model, trainer.optimizer.optimizer)
    assert (callback.run.status, len(callback.run.series("loss/total"))) == (status, 5)
    assert ("validation/loss" in callback.run.names) == (event != "on_prediction_step")


@pytest.mark.parametrize(
    ("settings", "stop_at", "events"),
    [
        ({}, ("epoch", 5), [("epoch", 0, 5)]),
        ({"eval_strategy": "epoch"}, ("epoch", 5), [("validation", 0, 5), ("epoch", 0, 5)]),
        (
            {"eval_strategy": "steps", "eval_steps": 3},
            ("validation", 3),
            [("validation", 0, 3), ("epoch", 0, 3)],
        ),
    ],
)
def test_a_listener_stops_the_trainer(settings, stop_at, events):
    diary = Diary(stop_at)
    callback = MonitorCallback(listeners=[diary])
    trainer = trainer_with(bert(), classified(), callback, given=HELD_OUT, **settings)
    trainer.train()
    assert trainer.state.global_step == stop_at[1]
    assert diary.events == events
    if settings:
        assert diary.results[0]["loss"] == logged(trainer, "eval_loss")[0]


def test_the_trainers_log_and_settings_are_recorded():
    class Logging(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            trainer.log({"mine": state.global_step / 2, "loss/total": 9.0, "words": "text"})
            copies.append(pickle.loads(pickle.dumps((callback, model))))

    callback, copies = MonitorCallback(config={"note": "mine"}), []
    settings = {"max_steps": 3, "hub_token": "hf_private"}
    trainer = trainer_with(bert(), classified(), callback, Logging, **settings)
    result = trainer.train()

    run = callback.run
    assert_series(run, "mine", [0.5, 1, 1.5])
    assert_series(run, "loss/total_logged", [9] * 3)
    assert_series(run, "trainer/train_loss", [result.training_loss], [3])
    config = run.info["config"]
    assert (config["learning_rate"], config["model"]["hidden_size"]) == (0.01, 8)
    assert config["note"] == "mine"
    assert "hf_private" not in str(config)
    assert copies[0][0].run.path == run.path


def test_results_that_a_subclass_or_an_earlier_callback_adds():
    class Extended(Trainer):
        def log(self, logs, *args):
            super().log({**logs, "eval_reward": 2.0} if "eval_loss" in logs else logs, *args)

        def evaluate(self, *args, **kwargs):
            results = super().evaluate(*args, **kwargs)
            self.log({"eval_perplexity": 3.0})
            return results

    class Evaluating(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                trainer.evaluate()

    callback = MonitorCallback()
    settings = {"kind": Extended, "given": HELD_OUT, "max_steps": 3}
    trainer = trainer_with(bert(), classified(), Evaluating, callback, **settings)
    trainer.train()
    assert_series(callback.run, "validation/loss", logged(trainer, "eval_loss"), [2])
    assert_series(callback.run, "validation/reward", [2], [2])
    assert_series(callback.run, "validation/perplexity", [3], [2])
    assert callback.run.info["last_step"] == 3


def test_the_callback_does_not_keep_the_model_alive():
    callback, model = MonitorCallback(), bert()
    trainer_with(model, classified(), callback, max_steps=1).train()
    model = weakref.ref(model)
    gc.collect()
    assert model() is None
    assert callback.run.status == "finished"


@pytest.mark.parametrize("their_bar", [True, False])
def test_only_one_progress_display(their_bar, capsys):
    callback = MonitorCallback("run.h5")
    trainer_with(bert(), classified(), callback, disable_tqdm=not their_bar).train()
    printed = capsys.readouterr().err
    assert ("epoch 1/2" in printed) != their_bar
    assert "run.h5" in printed
