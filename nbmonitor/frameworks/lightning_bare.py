"""Tells whether a number that a LightningModule's step returns without a name is its loss."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nbmonitor.frameworks.driver import FrameworkDriver
from nbmonitor.frameworks.lightning_values import LOSS_NAME, first_batch_values
from nbmonitor.frameworks.result_origin import ResultOrigin
from nbmonitor.torch_utils.scalars import leading_size

_SCORE_NAME = re.compile(
    r"(?<![a-z])(acc|accuracy|top_?\d+|f1|auc|auroc|m?iou|m?ap|r2|psnr|ssim|bleu|precision|recall"
    r"|ppl|perplexity|score|dice|jaccard|sim|similarity|corr|mcc|kappa|snr|sdr)(?![a-z])(?!.*loss)",
    re.IGNORECASE,
)


class BareResults:
    """For one call of a trainer."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        # By the kind of pass and its loader: what the result is by its origin, if not a loss.
        self._origins: dict[object, str | None] = {}
        self._latest: object = None
        self._is_loss: dict[str, bool] = {}

    def __getstate__(self) -> dict[str, Any]:
        """The trainer may be copied with its strategy. The copy has no part in the run."""
        return {"_trainer": None}

    def evaluation_step(self, original: Callable[..., Any], batch: Any, *others: Any) -> Any:
        """Follows each loader's first batch, which in a fit is by default the sanity check's."""
        if self._trainer is None:
            return original(batch, *others)
        self._latest = key = self._trainer.testing, others[1:]
        is_first = key not in self._origins
        self._origins.setdefault(key, None)
        if not (is_first and ResultOrigin.can_follow(self._trainer.lightning_module)):
            return original(batch, *others)
        with (origin := ResultOrigin()).following(batch):
            result = original(batch, *others)
        if _is_number(result):
            self._origins[key] = origin.doubt(result, leading_size(batch) or 0)
        return result

    def is_loss(self, value: Any, batch: Any, driver: FrameworkDriver) -> bool:
        """A phase's first batch decides: in a last one of one example, any result is one number."""
        if value is None:
            return False
        if (phase := driver.position.phase) not in self._is_loss:
            doubt = self._doubt(value, leading_size(batch) or 1)
            self._is_loss[phase] = doubt is None
            if doubt:
                reason = f'the step returns {doubt}; return the loss as {{"loss": ...}}'
                driver.guard.unavailable(f"the loss in {phase}", reason)
        return self._is_loss[phase]

    def _doubt(self, value: Any, examples: int) -> str | None:
        """Why `value` is not the loss; "" where that goes without saying."""
        if not _is_number(value) or getattr(value, "ndim", 0) >= examples:
            return ""
        number = float(value.detach() if isinstance(value, Tensor) else value)
        trains = self._trainer.training
        logged = {} if trains else first_batch_values(self._trainer)
        equal = [name for name, each in logged.items() if _is_same(each, number)]
        if losses := [name for name in logged if LOSS_NAME.fullmatch(name)]:
            return None if set(losses) & set(equal) else ""
        if equal and all(map(_SCORE_NAME.search, equal)):
            return f"what it logs as {equal[0]!r}"
        if not trains and (origin := self._origins.get(self._latest)):
            return origin
        # In half precision, a loss is often such a share by chance.
        dtypes = {self._trainer.lightning_module.dtype, getattr(value, "dtype", torch.float32)}
        counts = number * examples, number * examples / 100, number
        if dtypes <= {torch.float32, torch.float64} and any(
            0 <= count <= examples and math.isclose(count, round(count), rel_tol=2e-7)
            for count in counts
        ):
            return "a share or a count of the batch's examples, such as an accuracy"
        return None


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and value.is_floating_point()
    return isinstance(value, float)


def _is_same(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-5) or (math.isnan(first) and math.isnan(second))
