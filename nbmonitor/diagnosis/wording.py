"""Phrases that findings share."""

import json
from collections.abc import Sequence
from typing import Any

_NAMES_SHOWN = 6
_METADATA_CHARACTERS = 200


def listed(names: Sequence[str], count: int | None = None) -> str:
    """The first few of `count` names."""
    shown = names[:_NAMES_SHOWN]
    more = (count or len(names)) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more else "")


def counted(count: int, noun: str) -> str:
    """Such as "1 layer" or "2 layers"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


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
