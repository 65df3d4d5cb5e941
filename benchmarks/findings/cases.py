"""The runs. Thresholds were chosen on "calibration"; "held-out" shares no data or seed with it."""

import itertools
from dataclasses import replace
from typing import NamedTuple

from benchmarks.findings import tasks
from benchmarks.findings.recipe import Recipe


class Case(NamedTuple):
    """`rules` are the right answers, the main one first, and empty for a healthy run."""

    name: str
    recipe: Recipe
    rules: tuple[str, ...] = ()
    onset: int = 0


class Change(NamedTuple):
    """New values for a recipe, which must meet `suits`. `rate` multiplies the recipe's."""

    values: dict
    rules: tuple[str, ...] = ()
    suits: object = None
    onset: int = 0


_BASES = {
    "calibration": [
        Recipe("digits", "mlp", "adam", 3e-3),
        Recipe("digit_images", "cnn", "momentum", 0.02),
        Recipe("commonest", "lstm", "adam", 5e-3),
        Recipe("token_sum", "transformer", "sgd", 0.03),
        Recipe("diabetes", "mlp", "sgd", 0.03),
        Recipe("commonest", "transformer", "adamw", 2e-3, dropout=0.1),
        Recipe("digits", "mlp", "momentum", 0.05, depth=2, activation="tanh"),
        Recipe("token_sum", "lstm", "momentum", 0.03),
        Recipe("digit_images", "cnn", "adam", 1e-2, depth=2),
        Recipe("wine", "mlp", "sgd", 0.1, batch=16),
        Recipe("diabetes", "mlp", "adam", 1e-3, depth=3, activation="gelu", width=96),
    ],
    "held-out": [
        Recipe("clusters", "mlp", "adamw", 2e-3, width=72, depth=2, batch=48),
        Recipe("gratings", "cnn", "sgd", 0.08, width=36, batch=24),
        Recipe("even_count", "lstm", "adam", 4e-3, width=36, batch=24),
        Recipe("largest", "transformer", "momentum", 0.02, width=64, batch=24),
        Recipe("friedman", "mlp", "momentum", 0.01, width=60, depth=2, batch=64),
        Recipe("discs", "cnn", "adam", 2e-3, width=60, activation="leaky", batch=16),
        Recipe("largest", "lstm", "momentum", 0.1, width=40, batch=40),
        Recipe("even_count", "transformer", "adam", 1e-3, width=56, activation="gelu"),
        Recipe("cancer", "mlp", "sgd", 0.05, width=32, activation="tanh", batch=20),
        Recipe("friedman", "mlp", "adam", 5e-3, width=40, dropout=0.1),
        Recipe("gratings", "cnn", "adamw", 1e-3, depth=2, batch_norm=True),
    ],
}
_PRETRAINED = {
    "calibration": Recipe("topics", "pretrained", "adamw", 3e-5, steps=75, batch=8, depth=0),
    "held-out": Recipe("reviews", "pretrained", "adamw", 2e-5, steps=100, batch=8, depth=0),
}
_GANS = {
    "calibration": Recipe("digits", "gan", "adam", 2e-3, steps=500),
    "held-out": Recipe("gratings", "gan", "adam", 1e-3, steps=500, width=64),
}
_FIRST_SEEDS = {"calibration": 0, "held-out": 10_000}
SPLITS = tuple(_BASES)


def _classifies(recipe):
    return tasks.load(recipe.task).classes > 0


def _regresses(recipe):
    return not _classifies(recipe)


def _uses_adam(recipe):
    return recipe.optimizer.startswith("adam")


def _uses_sgd(recipe):
    return not _uses_adam(recipe)


def _embeds_with_sgd(recipe):
    return recipe.body in ("lstm", "transformer") and _uses_sgd(recipe)


_PLAIN = {"batch_norm": False, "dropout": 0.0}

HEALTHY = {
    "warm-up": Change({"schedule": "warm_up"}),
    "warm-up from almost 0": Change({"schedule": "slow_warm_up"}),
    "decay to 0": Change({"schedule": "to_zero"}),
    "cosine": Change({"schedule": "cosine", "clip": 1.0}),
    "restarts": Change({"schedule": "restarts"}),
    "zero-initialised": Change({"zero_output": True, "hidden_bias": 0.0}),
    "frozen body in eval mode": Change({"frozen_body": True}),
    "sparse embedding": Change({"sparse": True}, suits=_embeds_with_sgd),
    "bias before batch norm": Change({"batch_norm": True, "dropout": 0.2}),
    "converged to 0": Change({"examples": 24, "steps": 800}),
    "negative loss": Change({"loss": "offset"}),
    "loss that turns negative": Change({"loss": "log", "clip": 1.0}, suits=_regresses),
    "label smoothing": Change({"loss": "smoothed", "loss_as_number": True}, suits=_classifies),
    "accumulation": Change({"accumulate": 4, "zero_grad": "in_place", "batch": 8, "steps": 500}),
    "GradScaler": Change({"scaler": True}),
    "batches of 2": Change({"batch": 2, "rate": 0.2, "batch_norm": False, "steps": 500}),
    "large targets": Change(
        {"target_scale": 100.0}, suits=lambda r: _regresses(r) and _uses_adam(r)
    ),
    "batches of 1": Change({"batch": 1, "rate": 0.1, "batch_norm": False, "steps": 600}),
    "mostly noise": Change({"wrong_labels": 0.7}),
    "trained before": Change({"earlier_steps": 300, "rate": 0.1}),
    "deep, default weights": Change({"depth": 5, "activation": "relu", "steps": 500}),
    "cautious rate": Change({"rate": 0.2}),
    "bold rate": Change({"rate": 3.0, "clip": 1.0}),
    "deep": Change({"depth": 6, "gain": 2.4, "activation": "relu", "rate": 0.5}),
}

FAULTS = {
    "NaN in a batch": Change({"accident": "nan", "accident_step": 73}, ("non_finite",), onset=73),
    "square root of 0": Change(
        {"accident": "sqrt_of_zero", "accident_step": 20}, ("non_finite",), onset=20
    ),
    "gradient ascent": Change({"loss": "ascent"}, ("diverging",)),
    "rate that grows": Change(
        {"schedule": "growing"}, ("diverging", "learning_rate_high"), onset=90
    ),
    "corrupt batch": Change(
        {"accident": "outlier", "accident_step": 163, "clip": 1.0, **_PLAIN, "activation": "relu"},
        ("loss_spike",),
        onset=163,
    ),
    "deep, with large weights": Change(
        {"depth": 12, "gain": 6.0, "activation": "relu", **_PLAIN}, ("exploding_gradients",)
    ),
    "very deep, with batch norm": Change(
        {"depth": 50, "batch_norm": True, "activation": "relu", "steps": 100},
        ("exploding_gradients",),
    ),
    "deep sigmoid": Change(
        {"depth": 10, "activation": "sigmoid", **_PLAIN}, ("vanishing_gradients",), _uses_sgd
    ),
    "deep, with small weights": Change(
        {"depth": 8, "gain": 0.1, "activation": "tanh", **_PLAIN},
        ("vanishing_gradients",),
        _uses_sgd,
    ),
    "negative biases": Change(
        {"hidden_bias": -3.0, "activation": "relu", **_PLAIN}, ("dead_units",)
    ),
    "tanh with large weights": Change(
        {"gain": 80.0, "activation": "tanh", "depth": 2, **_PLAIN}, ("saturated_units",)
    ),
    "Adam rate x300": Change({"rate": 300.0}, ("learning_rate_high", "diverging"), _uses_adam),
    "SGD rate x100": Change({"rate": 100.0}, ("learning_rate_high", "diverging"), _uses_sgd),
    "rate / 10,000": Change({"rate": 1e-4}, ("learning_rate_low",)),
    "detached body": Change({"detached_body": True}, ("not_updating",)),
    "body not in the optimizer": Change({"optimizer_has_body": False}, ("not_updating",)),
    "no optimizer.step()": Change({"calls_step": False}, ("not_updating",)),
    "bfloat16 weights": Change({"bfloat16": True, "rate": 0.005}, ("not_updating",)),
    "no zero_grad": Change({"zero_grad": "never"}, ("gradients_not_zeroed",)),
    "softmax output": Change({"softmax_output": True}, ("double_softmax",), _classifies),
    "softmax output, loss.item()": Change(
        {"softmax_output": True, "loss_as_number": True}, ("double_softmax",), _classifies
    ),
    "never in train mode": Change({"train_mode": "never", "dropout": 0.2}, ("wrong_mode",)),
    "left in eval mode": Change(
        {"train_mode": "at_first", "batch_norm": True}, ("wrong_mode",), onset=26
    ),
    "validation in train mode": Change(
        {"eval_mode": False, "dropout": 0.3}, ("wrong_mode",), onset=25
    ),
    "few, noisy examples": Change(
        {"examples": 64, "wrong_labels": 0.5, "steps": 600, "dropout": 0.0}, ("overfitting",)
    ),
    "labels out of line": Change({"misaligned_labels": True, "steps": 600}, ("plateau",)),
    "slow loader": Change({"loader_seconds": 0.04, "steps": 125}, ("data_loading_bound",)),
}


def changed(recipe, change):
    """`recipe` with the change made."""
    return replace(recipe, **change.values | {"rate": recipe.rate * change.values.get("rate", 1)})


def cases(split, repeats=4):
    """Each base twice, each change on `repeats` bases in turn, the GANs and the fine-tunings."""
    bases, turn = _BASES[split], itertools.cycle(_BASES[split])
    found = [Case("plain", base) for base in bases * 2]
    for name, change in (HEALTHY | FAULTS).items():
        suitable = (base for base in turn if change.suits is None or change.suits(base))
        for base in itertools.islice(suitable, repeats):
            found.append(Case(name, changed(base, change), change.rules, change.onset))
    gan, tuned = _GANS[split], _PRETRAINED[split]
    found += [Case("GAN", replace(gan, zero_grad=how)) for how in ("to_none", "in_place") * 2]
    found.append(Case("fine-tuning", tuned))
    for name in ("cosine", "frozen body in eval mode"):
        recipe = changed(tuned, HEALTHY[name])
        found.append(Case(name, replace(recipe, rate=3e-3) if recipe.frozen_body else recipe))
    for name in ("never in train mode", "Adam rate x300"):
        found.append(Case(name, changed(tuned, FAULTS[name]), FAULTS[name].rules))
    return [
        case._replace(recipe=replace(case.recipe, seed=seed))
        for seed, case in enumerate(found, _FIRST_SEEDS[split])
    ]
