"""Metrics from summed counts, as scikit-learn defines them with `zero_division=0`."""

import numpy as np

from nbmonitor.records import Floats


def _ratio(top: Floats, bottom: Floats) -> Floats:
    return np.asarray(np.divide(top, bottom, out=np.zeros_like(top), where=bottom > 0))


def _averaged(hits: Floats, true: Floats, predicted: Floats) -> dict[str, float]:
    """The macro averages over the classes that occur; 0 where none does."""
    occurring = max(int(np.count_nonzero(true + predicted)), 1)
    precision = float(_ratio(hits, predicted).sum()) / occurring
    recall = float(_ratio(hits, true).sum()) / occurring
    return {
        "f1": float(_ratio(2 * hits, true + predicted).sum()) / occurring,
        "precision": precision,
        "recall": recall,
        "g_measure": (precision * recall) ** 0.5,
    }


def class_metrics(hits: Floats, true: Floats, predicted: Floats) -> dict[str, float]:
    """From each class's count of hits, of targets and of predictions."""
    total = true.sum()
    if not total:
        return {}
    spread = (true * (total - true)).sum() * (predicted * (total - predicted)).sum()
    covariance = hits.sum() * total - (true * predicted).sum()
    scored = slice(1, 2) if len(hits) == 2 else slice(None)
    return {
        "accuracy": float(hits.sum() / total),
        **_averaged(hits[scored], true[scored], predicted[scored]),
        "mcc": float(covariance / np.sqrt(spread)) if spread else 0.0,
    }


def label_metrics(
    hits: Floats, true: Floats, predicted: Floats, seen: Floats, rows: float, exact_rows: float
) -> dict[str, float]:
    """From each label's counts. Accuracy is the share of examples with every label right."""
    if not rows:
        return {}
    spread = true * (seen - true) * predicted * (seen - predicted)
    correlations = _ratio(hits * seen - true * predicted, np.sqrt(spread))
    return {
        "accuracy": float(exact_rows / rows),
        **_averaged(hits, true, predicted),
        "mcc": float(correlations.sum() / max(np.count_nonzero(true + predicted), 1)),
    }


@np.errstate(all="ignore")
def regression_metrics(
    count: Floats, spread: Floats, absolute: Floats, squared: Floats
) -> dict[str, float]:
    """From each output column's count, targets' sum of squared deviations, and error sums."""
    used = count > 0
    if not used.any():
        return {}
    count, spread, absolute, squared = count[used], spread[used], absolute[used], squared[used]
    # Constant targets score 1 if met exactly, and otherwise 0.
    r2 = np.where(spread == 0, 1 - np.sign(squared), 1 - squared / spread)
    return {
        "mae": float((absolute / count).mean()),
        "rmse": float(np.sqrt(squared / count).mean()),
        "r2": float(r2.mean()) if count.min() > 1 else float("nan"),
    }
