"""Decides what the loss of a batch compared, and keeps each verdict for the batches like it."""

from collections.abc import Callable, Mapping

import torch

from nbmonitor.frameworks import fitted_pairs, heard_pairs
from nbmonitor.frameworks.evidence import Evidence, Pair, UnscorableError

# Gives a batch's pairs by the output's name, without waiting for a device.
Reader = Callable[[Evidence], Mapping[str, Pair]]


class Pairing:
    """`assume` is the last resort: it gives a reader, or raises `UnscorableError`.

    `trained` is filled with the guesses that training bore out, by form, and may be used again.
    """

    def __init__(
        self,
        assume: Callable[[Evidence], Reader],
        smoothing: float = 0.0,
        trained: dict[object, fitted_pairs.Guess] | None = None,
    ) -> None:
        self._assume, self._smoothing = assume, smoothing
        self._trained = {} if trained is None else trained
        # By form and by whether there was a graph. A string says why there are no pairs.
        self._verdicts: dict[tuple[object, bool], Reader | str] = {}
        self._heard: dict[tuple[object, bool], heard_pairs.Choice | str] = {}

    def wants_gradients(self, seen: Evidence) -> bool:
        """Whether `pairs` would know more after the backward pass."""
        return seen.has_graph and (seen.form, True) not in self._verdicts and not self._hear(seen)

    def pairs(self, seen: Evidence) -> Mapping[str, Pair]:
        """The pairs by the output's name. Raises `UnscorableError` if they are not known."""
        key = seen.form, seen.has_graph
        if key not in self._verdicts:
            try:
                with torch.no_grad():
                    self._verdicts[key] = self._decide(seen)
            except UnscorableError as error:
                self._verdicts[key] = str(error)
        if isinstance(verdict := self._verdicts[key], str):
            raise UnscorableError(verdict)
        return verdict(seen)

    def _hear(self, seen: Evidence) -> heard_pairs.Choice | str:
        form = seen.form
        # What autograd has shown in training holds for the same code without a graph.
        key = form, seen.has_graph or (form, True) in self._heard
        if key not in self._heard:
            try:
                with torch.no_grad():
                    self._heard[key] = heard_pairs.choose(seen)
            except UnscorableError as error:
                self._heard[key] = str(error)
        return self._heard[key]

    def _decide(self, seen: Evidence) -> Reader:
        if isinstance(choice := self._hear(seen), str):
            raise UnscorableError(choice)
        if choice:
            return lambda batch: {
                name: heard_pairs.pair_of(batch, links) for name, links in choice.items()
            }
        guess = fitted_pairs.fit(seen, self._smoothing)
        if not seen.has_graph:
            guess = guess or self._trained.get(seen.form)
        if guess is None:
            return self._assume(seen)
        if seen.has_graph:
            self._trained[seen.form] = guess
        name = seen.outputs[guess.output].name
        return lambda batch: {name: fitted_pairs.pair_of(batch, guess)}
