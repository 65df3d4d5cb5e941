"""A framework's hyperparameters, as a run's config."""

import json
from collections.abc import Mapping
from typing import Any

from nbmonitor.text import to_json

# Anything larger is data or a model that happened to be a constructor's argument.
_MOST_CHARACTERS = 2_000


def plain_settings(settings: Mapping[Any, Any]) -> dict[str, Any]:
    """`settings` in JSON types, with only the type's name in place of anything large."""
    return {str(name): _plain(value) for name, value in settings.items()}


def _plain(value: Any) -> Any:
    try:
        size = value.numel() if hasattr(value, "numel") else getattr(value, "size", 0)
        if not isinstance(size, int) or size <= _MOST_CHARACTERS:
            plain = to_json(value)
            if len(json.dumps(plain)) <= _MOST_CHARACTERS:
                return plain
    except Exception:
        # The user did not ask for this value, so it is no reason to stop or to warn.
        pass
    return f"<{type(value).__name__}>"
