"""Metrics of regression, as scikit-learn defines them."""

import numpy as np
import torch
from torch import Tensor

from nbmonitor.metrics.alignment import Aligned
from nbmonitor.metrics.scorer import Baseline, Judged, Scorer
from nbmonitor.records import Floats
from nbmonitor.torch_utils import devices


class RegressionScorer(Scorer):
    """Keeps sums for each output column. `spread` is the targets' sum of squared deviations."""

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        names = "count", "mean", "spread", "absolute_error", "squared_error"
        return dict.fromkeys(names, (self.layout.width,))

    def counted(self, piece: Aligned) -> Tensor:
        return self._wanted(piece.targets, piece.mask) & ~piece.targets.isinf()

    def count_piece(self, piece: Aligned) -> Tensor:
        columns = self._columns(
            piece.outputs, piece.targets, self._wanted(piece.targets, piece.mask)
        )
        outputs, targets, wanted = map(devices.float64_capable, columns)
        keep = wanted & ~targets.isinf()
        invalid = (wanted ^ keep).sum(dtype=torch.float64)
        targets = torch.where(keep, targets.double(), 0)
        errors = torch.where(keep, outputs.double() - targets, 0)
        count = keep.sum(0, dtype=torch.float64)
        mean = targets.sum(0) / count.clamp(min=1)
        spread = torch.where(keep, targets - mean, 0).square().sum(0)
        sums = [count, mean, spread, errors.abs().sum(0), errors.square().sum(0)]
        return torch.cat([*sums, count.new_zeros(1), invalid[None]])

    def judge(self, piece: Aligned) -> Judged:
        outputs, targets = (devices.float64_capable(each).double() for each in piece[:2])
        return Judged(targets, outputs, torch.zeros_like(outputs), (outputs - targets).abs())

    def baseline(self, state: dict[str, Floats]) -> Baseline:
        """Without the MAE, which needs the targets themselves."""
        results = self.compute({**state, "squared_error": state["spread"]})
        del results["mae"]
        return Baseline(state["mean"].item() if self.layout.width == 1 else None, results)

    def merge(self, first: Tensor, second: Tensor) -> Tensor:
        """Means and spreads combine by Chan's formula, and the rest adds up."""
        merged = super().merge(first, second)
        a, b, total = (self.state(each.to(merged.device)) for each in (first, second, merged))
        shift, share = b["mean"] - a["mean"], b["count"] / total["count"].clamp(min=1)
        total["mean"].copy_(a["mean"] + shift * share)
        total["spread"].add_(shift.square() * a["count"] * share)
        return merged

    @np.errstate(all="ignore")
    def compute(self, state: dict[str, Floats]) -> dict[str, float]:
        used = {name: sums[state["count"] > 0] for name, sums in state.items()}
        count, spread, squared = used["count"], used["spread"], used["squared_error"]
        if not len(count):
            return {}
        # Constant targets score 1 if met exactly, and otherwise 0.
        r2 = np.where(spread == 0, 1 - np.sign(squared), 1 - squared / spread)
        return {
            "mae": float((used["absolute_error"] / count).mean()),
            "rmse": float(np.sqrt(squared / count).mean()),
            "r2": float(r2.mean()) if count.min() > 1 else float("nan"),
        }
