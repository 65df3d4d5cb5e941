"""Tells logits from probabilities, by all the outputs of a run.

Scores are counted under both readings until one is seen that no probability can be. So no batch is
read differently from another, and nobody waits for a device to decide.
"""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from nbmonitor.metrics.alignment import Aligned
from nbmonitor.metrics.evaluation import Evaluation
from nbmonitor.metrics.layout import Layout
from nbmonitor.metrics.scorer import Scorer
from nbmonitor.records import Floats, Ints

# Room for rounding, and for the epsilon that some add.
_LOWEST, _HIGHEST = -1e-6, 1.001
# How far from 1 the sum of two probabilities in bfloat16 may be.
_SUM_TOLERANCE = 0.01
# Outputs that have looked like probabilities for this many points hardly turn out otherwise.
_MAX_CORRECTIONS = 1000


class EitherScorer(Scorer):
    """Its counts: the evidence for logits, then the counts as probabilities, then as logits.

    The evidence is a count, so that it travels with the others, from a device and between ranks.
    """

    def __init__(self, kind: type[Scorer], options: Evaluation, layout: Layout) -> None:
        super().__init__(options, layout)
        self.logit_scorer = kind(dataclasses.replace(options, from_logits=True), layout)
        self._probability_scorer = kind(dataclasses.replace(options, from_logits=False), layout)
        self._are_logits = False
        # That of all batches so far, on their device.
        self._evidence: Tensor | None = None
        self._corrections: list[Callable[[], None]] = []

    @property
    def takes_corrections(self) -> bool:
        """Whether what is recorded now may have to be replaced."""
        return not self._are_logits and len(self._corrections) < _MAX_CORRECTIONS

    def if_logits(self, correct: Callable[[], None]) -> None:
        """Call `correct` if the outputs turn out to be logits."""
        self._corrections.append(correct)

    def logit_counts(self, counts: Tensor) -> Tensor:
        """The part of `counts` that is `logit_scorer`'s."""
        return counts[1 + len(counts) // 2 :]

    def with_evidence(self, counts: Tensor) -> Tensor:
        """`counts`, with the evidence of the batches that they do not cover."""
        if self._are_logits:
            return torch.cat([counts.new_ones(1), counts[1:]])
        if self._evidence is None:
            return counts
        return torch.cat([counts[:1] + self._evidence.to(counts.device), counts[1:]])

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.logit_scorer.state_shapes()

    def compute(self, state: dict[str, Floats]) -> dict[str, float]:
        return self.logit_scorer.compute(state)

    def counted(self, piece: Aligned) -> Tensor:
        return self.logit_scorer.counted(piece)

    def count_piece(self, piece: Aligned) -> Tensor:
        as_logits = self.logit_scorer.count_piece(piece)
        if self._are_logits:
            # With this evidence, nobody reads the other counts.
            return torch.cat([as_logits.new_ones(1), as_logits, as_logits])
        evidence, earlier = self._no_probabilities(piece).sum()[None], self._evidence
        self._evidence = evidence if earlier is None else evidence + earlier.to(evidence.device)
        return torch.cat([evidence, self._probability_scorer.count_piece(piece), as_logits])

    def metrics(self, counts: Tensor) -> dict[str, float]:
        scorer, part = self._reading(counts)
        return scorer.metrics(part)

    def confusion(self, counts: Tensor) -> Ints | None:
        scorer, part = self._reading(counts)
        return scorer.confusion(part)

    def _no_probabilities(self, piece: Aligned) -> Tensor:
        scores, axis = piece.outputs, self.layout.axis
        outside = (scores < _LOWEST) | (scores > _HIGHEST)
        if self.layout.task == "binary" and axis is not None:
            off = (scores.sum(axis, dtype=torch.float32) - 1).abs() > _SUM_TOLERANCE
            outside = outside.any(axis) | off
        # Padding may hold anything.
        return outside & self.counted(piece)

    def _reading(self, counts: Tensor) -> tuple[Scorer, Tensor]:
        """The scorer that the evidence calls for, and its part of counts on the host."""
        if not self._are_logits and not counts.numpy()[0]:
            return self._probability_scorer, counts[1 : 1 + len(counts) // 2]
        self._are_logits = True
        corrections, self._corrections = self._corrections, []
        for correct in corrections:
            correct()
        return self.logit_scorer, self.logit_counts(counts)
