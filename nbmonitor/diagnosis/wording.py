"""Phrases that findings share."""

import json
from collections.abc import Sequence
from typing import Any

_METADATA_CHARACTERS = 200


def batch_sentence(metadata: Sequence[Any] | None) -> str:
    """What the user said of a step's batches, behind a space, or nothing."""
    if not metadata:
        return ""
    text = json.dumps(metadata[0] if len(metadata) == 1 else metadata, ensure_ascii=False)
    if len(text) > _METADATA_CHARACTERS:
        text = f"{text[:_METADATA_CHARACTERS]}... (the rest is in run.batch_metadata)"
    return f" The batch's metadata: {text}."


def ratio_phrase(log_ratio: float) -> str:
    """An update ratio, in the units of its chart too."""
    return f"{10 ** min(log_ratio, 300):.2g} times its size (log10 ratio {log_ratio:.1f})"
