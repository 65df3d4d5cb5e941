"""Takes a batch's mean loss apart again, if it is one of torch's usual losses of the outputs."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

# The scratch is a few copies of the outputs.
_MAX_OUTPUTS = 2**25
_USUAL_SMOOTHING = 0.1


@torch.no_grad()
def losses_by_target(
    loss: float, outputs: Tensor, targets: Tensor, counted: Tensor
) -> Tensor | None:
    """Each target's loss, if some usual one has `loss` as its mean over those that are `counted`.

    It waits for the device.
    """
    if outputs.numel() > _MAX_OUTPUTS or not outputs.is_floating_point():
        return None
    outputs = outputs if outputs.dtype == torch.float64 else outputs.float()
    for each in _candidates(outputs, targets):
        if math.isclose(float(each[counted].mean()), loss, rel_tol=1e-5, abs_tol=1e-6):
            return each
    return None


def _candidates(outputs: Tensor, targets: Tensor) -> Iterator[Tensor]:
    # Values are clamped, since on a device one out of range is an error that lasts.
    if outputs.numel() == targets.numel():
        pair = outputs.reshape(targets.shape), targets.to(outputs.dtype)
        for function in (F.mse_loss, F.l1_loss, F.smooth_l1_loss):
            yield function(*pair, reduction="none")
        yield F.binary_cross_entropy_with_logits(*pair, reduction="none")
        predicted, true = (each.nan_to_num().clamp(0, 1) for each in pair)
        yield F.binary_cross_entropy(predicted, true, reduction="none")
        return
    for scores in (outputs, outputs.movedim(1, -1)) if outputs.ndim > 2 else (outputs,):
        if scores.shape[:-1] == targets.shape:
            classes = targets.long().clamp(0, scores.shape[-1] - 1)[..., None]
            logarithms = scores.log_softmax(-1)
            entropy = -logarithms.gather(-1, classes)[..., 0]
            yield entropy
            yield entropy.lerp(-logarithms.mean(-1), _USUAL_SMOOTHING)
            yield -scores.gather(-1, classes)[..., 0]
