"""Reduces batches to a row for each example, on their device, and brings many rows over at once."""

import numpy as np
import torch
from torch import Tensor

from nbmonitor.metrics.alignment import Aligned, pieces
from nbmonitor.metrics.example_metadata import BatchMetadata
from nbmonitor.metrics.hardest import ROW, Hardest
from nbmonitor.metrics.scorer import Scorer

_MOST_ROWS, _MOST_PIECES = 2**14, 256


class ExampleRows:
    """Feeds a `Hardest`. `metadata` is that of the batches whose rows it has yet to get."""

    def __init__(self, hardest: Hardest) -> None:
        self._hardest = hardest
        self.metadata: list[BatchMetadata] = []
        # Each with the position of its first example, and the element at which it begins.
        self._pieces: list[tuple[int, int, Tensor]] = []
        self._rows = 0

    def add(self, start: int, batch: Aligned, scorer: Scorer) -> int:
        """The examples' axis is first, and the classes' last. Returns an example's targets."""
        has_classes = scorer.layout.task in ("binary", "multiclass")
        elements, done = batch.outputs[0].numel() // (scorer.layout.width if has_classes else 1), 0
        for piece in pieces(batch, scorer.layout.axis):
            counted = scorer.counted(piece)
            examples, element = divmod(done, elements)
            self._pieces.append((start + examples, element, _reduced(piece, counted, scorer)))
            self._rows += len(counted)
            done += counted.numel()
            is_full = self._rows > _MOST_ROWS or len(self._pieces) > _MOST_PIECES
            if is_full and not done % elements:
                self.drain()
        return elements

    def drain(self) -> None:
        """This waits for the device."""
        if not self._pieces:
            return
        taken, self._pieces, self._rows = self._pieces, [], 0
        table = np.hstack([each.cpu().double().numpy() for *_, each in taken])
        positions = np.concatenate([start + np.arange(each.shape[1]) for start, _, each in taken])
        offsets = np.concatenate([np.full(each.shape[1], element) for _, element, each in taken])
        end, sums, worst = int(positions[-1]) + 1, table[:4], np.arange(len(positions))
        if offsets.any():
            # A large example came in several pieces.
            firsts = np.flatnonzero(offsets == 0)
            sums = np.add.reduceat(sums, firsts, axis=1)
            worst = np.lexsort([-table[4], ~np.isnan(table[4]), positions])[firsts]
        count, loss, wrong, checksum = sums
        element, target, prediction, confidence = table[5:, worst]
        rows = np.zeros(len(count), ROW)
        rows["position"], rows["element"] = positions[worst], offsets[worst] + element
        rows["target"], rows["confidence"], rows["checksum"] = target, confidence, checksum
        rows["prediction"] = prediction
        rows["loss"], rows["wrong_share"] = loss / count.clip(1), wrong / count.clip(1)
        self._hardest.add(rows[count > 0], self.metadata)
        self.metadata = [each for each in self.metadata if each.start + each.size > end]


def _reduced(piece: Aligned, counted: Tensor, scorer: Scorer) -> Tensor:
    """A column for each example: four sums over its targets, and then five values of its worst."""
    target, prediction, confidence, loss = scorer.judge(piece)
    counted = counted.to(loss.device)
    wrong = (target != prediction) | loss.isnan()

    def by_example(values: Tensor) -> Tensor:
        return values.to(loss.dtype).reshape(len(counted), -1)

    sums = [
        by_example(torch.where(counted, each, 0)).sum(1) for each in (counted, loss, wrong, target)
    ]
    highest, element = by_example(torch.where(counted, loss, -torch.inf)).max(1, keepdim=True)
    worst = [by_example(each).gather(1, element) for each in (target, prediction, confidence)]
    return torch.stack([*sums, *(each[:, 0].to(loss.dtype) for each in (highest, element, *worst))])
