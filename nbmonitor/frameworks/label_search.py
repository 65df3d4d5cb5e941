"""Finds out, in the first batches of training and of each pass, which labels the loss uses.

A trainer shows a callback the outputs, the batch and the loss, but not how they belong together.
A guess is borne out if its cross-entropy is the loss, or if the loss's gradient raises its labels.
"""

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from nbmonitor.frameworks import label_guesses
from nbmonitor.frameworks.driver import FrameworkDriver
from nbmonitor.frameworks.label_guesses import Comparison, Evidence, Guess
from nbmonitor.schema import TRAIN
from nbmonitor.torch_utils import internals

# So many batches in a row settle it. Mixup, for one, leans towards the labels in every other batch.
_BY_LOSS, _OTHERWISE = 2, 6
# A teacher's term may outweigh some of the labels, and a few labels say little.
_AGREEING_SHARE, _ENOUGH_LABELS = 0.75, 8
_REFUTED = "the loss does not train the outputs towards any one of the batch's sets of labels"
_UNKNOWN = "nothing shows which outputs and labels the loss compares"


@dataclass
class Verdict:
    """What a phase's batches have shown so far. Without a `guess`, they are not scored."""

    guess: Guess | None = None
    is_settled: bool = False
    is_shown: bool = False
    streak: int = 0
    agreed: dict[Guess, float] = field(default_factory=dict)
    labels: Counter[Guess] = field(default_factory=Counter)


@dataclass
class Trial:
    """One batch's evidence: the guess that `explains` its loss, or each call's `raised` classes."""

    candidates: Mapping[Guess, Comparison] = field(default_factory=dict)
    explains: Guess | None = None
    raised: dict[tuple[int, int | None], Tensor] = field(default_factory=dict)
    hooks: list[Any] = field(default_factory=list)


class LabelSearch:
    """For one call of a trainer. `verdicts`, by phase, outlast it. `fix` ends a gap's reason."""

    def __init__(
        self, driver: FrameworkDriver, verdicts: dict[str, Verdict], fix: str = ""
    ) -> None:
        self._driver, self._verdicts, self._fix = driver, verdicts, fix

    @property
    def verdict(self) -> Verdict:
        """That of the phase under way."""
        return self._verdicts.setdefault(self._driver.position.phase, Verdict())

    def examine(self, batch: Evidence, term: Tensor | None = None) -> Trial:
        """Before a batch's backward pass. `term` is another loss, which this one may include."""
        trial, loss = Trial(), batch.loss
        if loss is None or not loss.isfinite().all():
            return trial
        ignored, trained = internals.ignored_label(loss), self._verdicts.get(TRAIN, Verdict()).guess
        if not loss.requires_grad and trained is not None:
            ignored = trained.ignored
        trial.candidates = candidates = label_guesses.comparisons(batch, ignored)
        trial.explains = label_guesses.explaining_loss(candidates, batch)
        if trial.explains is not None or not loss.requires_grad:
            return trial
        for call, axis in {(guess.call, each.axis) for guess, each in candidates.items()}:
            if batch.outputs[call].requires_grad:
                hear = functools.partial(self._hear_gradient, trial, call, axis)
                trial.hooks.append(batch.outputs[call].register_hook(hear))
        if term is not None and term is not loss and term.requires_grad:
            guess = label_guesses.explaining_loss(candidates, batch._replace(loss=term))
            trial.hooks.append(term.register_hook(lambda _: setattr(trial, "explains", guess)))
        return trial

    def conclude(
        self, trial: Trial, assumed: Guess | None, *, insists: bool = False
    ) -> Guess | None:
        """After backward: how to score the batch. If the user `insists`, it is always scored."""
        for hook in trial.hooks:
            hook.remove()
        verdict, trained = self.verdict, self._verdicts.get(TRAIN)
        # Metrics over only some batches would mislead, so as a rule one that fails settles it.
        guess, is_shown, is_final = trial.explains, True, bool(trial.candidates)
        if guess is None and trial.raised:
            guess, is_final = _borne_out(verdict, trial)
        elif guess is None and trained is not None and trained.is_shown:
            guess = trained.guess
            # As in a graph's nodes, a pass may have a mask of its own.
            masks = {each.mask for each in trial.candidates} - {None, "attention_mask"}
            if verdict is not trained and guess and guess.mask and len(masks) > 1:
                guess, is_shown = None, False
        elif guess is None:
            guess, is_shown = assumed, False
        if guess is None and insists:
            guess, is_shown = assumed, False
        verdict.streak = verdict.streak + 1 if guess == verdict.guess else 1
        enough = _OTHERWISE if trial.explains is None else _BY_LOSS
        verdict.guess, verdict.is_shown = guess, is_shown
        verdict.is_settled = verdict.streak >= enough or (guess is None and is_final)
        if guess is None:
            reason = _REFUTED if is_shown else _UNKNOWN
            phase = self._driver.position.phase
            self._driver.guard.unavailable("metrics", f"in {phase}, {reason}{self._fix}")
            if verdict.is_settled:
                self._driver.forget_scores()
        return guess

    def _hear_gradient(
        self, trial: Trial, call: int, axis: int | None, gradient: Tensor | None
    ) -> None:
        with self._driver.guard("metrics"):
            if gradient is not None:
                raised = label_guesses.raised_classes(gradient, axis)
                # Outputs that only pass through a compiled step get zeros.
                if raised.max() >= 0:
                    trial.raised[call, axis] = raised


def _borne_out(verdict: Verdict, trial: Trial) -> tuple[Guess | None, bool]:
    """The guess that the gradients so far agree with best, and whether all are refuted."""
    shares = {}
    for guess, comparison in trial.candidates.items():
        if (raised := trial.raised.get((guess.call, comparison.axis))) is not None:
            agreed, labels = label_guesses.agreement(guess, comparison, raised)
            verdict.agreed[guess] = verdict.agreed.get(guess, 0) + agreed
            verdict.labels[guess] += labels
            shares[guess] = verdict.agreed[guess] / max(verdict.labels[guess], 1)
    best = max(shares, key=shares.__getitem__)
    if shares[best] >= _AGREEING_SHARE:
        return best, False
    return None, max(verdict.labels.values()) >= _ENOUGH_LABELS
