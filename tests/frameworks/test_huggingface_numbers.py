"""What the Trainer's callback records, against the Trainer's own log and scikit-learn."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from sklearn.metrics import accuracy_score, confusion_matrix, f1_score, mean_absolute_error
from torch import nn
from transformers import Trainer, TrainerCallback

import nbmonitor
from nbmonitor.huggingface import MonitorCallback
from tests.frameworks.helpers import (
    EVERY_STEP,
    assert_identical,
    assert_nothing_left,
    assert_series,
    epochs_of,
    gradient_norm,
    outcome,
)
from tests.frameworks.huggingface_parts import (
    VOCABULARY,
    bert,
    classified,
    continued,
    llama,
    logged,
    stacked,
    texts,
    trainer_with,
)


class Norms(TrainerCallback):
    def __init__(self):
        self.norms = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.norms.append(gradient_norm(model.parameters()))


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        assert not return_outputs
        labels = inputs.pop("labels")
        weight = torch.tensor([1.0, 5.0, 2.0])
        return F.cross_entropy(model(**inputs).logits, labels, weight) + 3


def summed_loss(outputs, labels, num_items_in_batch):
    return F.cross_entropy(outputs.logits, labels, reduction="sum") / num_items_in_batch


def with_scaler(trainer, initial=256.0):
    """What fp16=True sets up, which accelerate refuses on a CPU."""
    accelerator = trainer.accelerator
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=initial)
    accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(trainer.optimizer.optimizer)
    return trainer


CASES = {
    "bert": (bert, classified, {}),
    "bert, smoothed": (bert, classified, {"label_smoothing_factor": 0.2}),
    "bert, compute_loss": (bert, classified, {"kind": OwnLoss}),
    "bert, compute_loss_func": (bert, classified, {"given": {"compute_loss_func": summed_loss}}),
    "bert, scaled": (bert, classified, {}),
    "llama": (llama, continued, {}),
    "llama, smoothed": (llama, continued, {"label_smoothing_factor": 0.2}),
    "llama, bf16": (llama, continued, {"bf16": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_numbers_are_the_trainers_own_and_nothing_changes(case):
    make_model, make_data, settings = CASES[case]
    callback, norms, outcomes = MonitorCallback(every=EVERY_STEP), Norms(), []
    for callbacks in ([], [callback, norms]):
        model = make_model()
        trainer = trainer_with(
            model, make_data(), *callbacks, gradient_accumulation_steps=3, **settings
        )
        (with_scaler(trainer) if "scaled" in case else trainer).train()
        outcomes.append(outcome(model))
    assert_identical(*outcomes)
    assert_nothing_left(model, trainer.optimizer.optimizer)
    assert not {"training_step", "prediction_step", "get_batch_samples"} & vars(trainer).keys()

    run = callback.run
    assert trainer.state.global_step == 4
    assert_series(run, "loss/total", logged(trainer, "loss"), rtol=1e-6)
    assert_series(run, "learning_rate/0", [0.01, 0.0075, 0.005, 0.0025])
    assert_series(run, "gradient_norm/total", norms.norms)
    assert max(norms.norms) < 1.001 < max(logged(trainer, "grad_norm"))
    assert_series(run, "trainer/grad_norm", logged(trainer, "grad_norm"))
    assert_series(run, "trainer/mean_loss", logged(trainer, "loss"))
    assert epochs_of(run) == [0, 0, 1, 1]
    assert run.series("system/total_examples").iloc[-1] == 76
    assert ("amp/loss_scale" in run.names) == ("scaled" in case)
    assert len(run.series("train/accuracy")) == len(run.stats("activations", "(model)")) == 4
    assert (run.status, run.gaps, run.findings) == ("finished", [], [])


def test_an_overflow_is_a_skipped_step():
    callback = MonitorCallback(every=EVERY_STEP)
    trainer = with_scaler(trainer_with(bert(), classified(), callback), 2.0**127)
    trainer.train()
    skipped = callback.run.series("amp/skipped")
    assert skipped.tolist() == [not np.isfinite(norm) for norm in logged(trainer, "grad_norm")]
    assert skipped.any()
    assert_series(callback.run, "loss/total", logged(trainer, "loss"))


def assert_scores(run, phase, true, predicted):
    kept = true != -100
    true, predicted = true[kept], predicted[kept]
    assert run.series(f"{phase}/accuracy").iloc[-1] == pytest.approx(
        accuracy_score(true, predicted)
    )
    expected = f1_score(true, predicted, average="macro")
    assert run.series(f"{phase}/f1").iloc[-1] == pytest.approx(expected)


def logits_for(model, batch):
    with torch.no_grad():
        outputs = model.eval()(**batch)
    return outputs[1]


def test_evaluation_results_and_our_own_scores():
    def compute_metrics(prediction):
        return {"accuracy": 7.0, "examples": len(prediction.label_ids), "report": "text"}

    callback, model, held_out = MonitorCallback(), bert(), classified(21, seed=1)
    given = {"eval_dataset": held_out, "compute_metrics": compute_metrics}
    settings = {"eval_strategy": "steps", "eval_steps": 5, "eval_on_start": True}
    trainer = trainer_with(model, classified(), callback, given=given, **settings)
    trainer.train()

    run, batch = callback.run, stacked(held_out)
    predicted = logits_for(model, batch).argmax(1)
    assert_series(run, "validation/loss", logged(trainer, "eval_loss"), [0, 5, 10])
    assert_series(run, "validation/examples", [21] * 3, [0, 5, 10])
    assert_series(run, "validation/accuracy_logged", [7] * 3, [0, 5, 10])
    assert_series(run, "trainer/eval_runtime", logged(trainer, "eval_runtime"), [0, 5, 10])
    assert not [name for name in run.names if name.startswith("eval") or name == "epoch"]
    assert_scores(run, "validation", batch["labels"], predicted)
    matrix = run.confusion_matrix()
    assert matrix.index.tolist() == ["low", "middle", "high"]
    assert matrix.to_numpy().tolist() == confusion_matrix(batch["labels"], predicted).tolist()


class OwnLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, VOCABULARY)

    def forward(self, input_ids, labels, **_):
        logits = self.table(input_ids)
        return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:]), logits


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


GENERATING = {"kind": transformers.Seq2SeqTrainer, "predict_with_generate": True}


@pytest.mark.parametrize(
    ("make_model", "shifts", "settings"),
    [
        (llama, True, {}),
        (llama, True, {"label_smoothing_factor": 0.1}),
        (OwnLanguageModel, True, {}),
        (lambda: bert(transformers.BertForMaskedLM), False, {}),
        (t5, False, GENERATING),
    ],
)
def test_tokens_are_scored_against_the_labels_that_the_loss_uses(make_model, shifts, settings):
    callback, model, data = MonitorCallback(), make_model(), continued(13)
    trainer = trainer_with(model, None, callback, **settings)
    results = trainer.predict(data).metrics

    batch = stacked(data)
    labels, predicted = batch["labels"], logits_for(model, batch).argmax(-1)
    if shifts:
        labels, predicted = labels[:, 1:], predicted[:, :-1]
    assert_scores(callback.run, "test", labels, predicted)
    assert_series(callback.run, "test/loss", [results["test_loss"]], [0])


def test_training_scores_cover_every_micro_batch():
    callback, model, data = MonitorCallback(), llama(), continued()
    trainer_with(model, data, callback, learning_rate=0.0, gradient_accumulation_steps=2).train()
    batch = stacked(data)
    predicted = logits_for(model, batch).argmax(-1)
    assert_scores(callback.run, "train_epoch", batch["labels"][:, 1:], predicted[:, :-1])


def test_the_task_comes_from_the_models_config():
    callback, model = MonitorCallback(), bert(num_labels=1)
    data = [{"input_ids": text, "labels": text[0] / 4} for text in texts(13)]
    trainer_with(model, None, callback).evaluate(data)
    expected = mean_absolute_error(stacked(data)["labels"], logits_for(model, stacked(data)))
    assert callback.run.series("validation/mae")[0] == pytest.approx(expected)

    evaluation = nbmonitor.Evaluation(metrics=["recall"], threshold=0.01)
    callback, model = MonitorCallback(evaluation=evaluation), bert(num_labels=3)
    data = [{"input_ids": text, "labels": (text[:3] > 5).float()} for text in texts(13)]
    trainer_with(model, None, callback).evaluate(data)
    assert callback.run.series("validation/recall")[0] == 1


def test_outputs_that_cannot_be_scored_are_a_gap_and_no_error():
    class Ranking(OwnLanguageModel):
        def forward(self, input_ids, labels):
            scores = self.table(input_ids)
            return {"loss": scores.square().mean(), "logits": scores}

    callback = MonitorCallback()
    trainer_with(
        Ranking(), [{"input_ids": text, "labels": text[:5]} for text in texts()], callback
    ).train()
    assert len(callback.run.series("loss/total")) == 10
    assert [gap["what"] for gap in callback.run.gaps] == ["metrics"]


def test_a_compiled_model_keeps_its_graphs_and_is_scored():
    graphs, counts, outcomes = [], [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    callback = MonitorCallback(every=EVERY_STEP)
    for callbacks in ([], [callback]):
        torch.compiler.reset()
        torch.manual_seed(0)
        model = torch.compile(OwnLanguageModel(), backend=backend, fullgraph=True)
        trainer = trainer_with(model, continued(16), *callbacks, remove_unused_columns=False)
        trainer.train()
        counts.append(len(graphs))
        outcomes.append(outcome(model))
    assert counts == [1, 2]
    assert_identical(*outcomes)
    assert_series(callback.run, "loss/total", logged(trainer, "loss"))
    assert len(callback.run.series("train/accuracy")) == 4
