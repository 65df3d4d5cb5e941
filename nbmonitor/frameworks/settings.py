"""A framework's hyperparameters, as a run's config."""

import json
from collections.abc import Mapping
from typing import Any

from nbmonitor.json_values import items_of, setting_to_json

# Anything larger is data or a model that happened to be a constructor's argument.
_MOST_CHARACTERS = 2_000
# A config object that is one argument holds all the settings, and is seldom data.
_MOST_CONFIG_CHARACTERS = 50_000


def plain_settings(settings: Mapping[Any, Any]) -> dict[str, Any]:
    """`settings` in JSON types, with only the type's name in place of anything large."""
    return {str(name): _plain(value) for name, value in items_of(settings, settings)}


def _plain(value: Any) -> Any:
    try:
        plain = setting_to_json(value, _MOST_CONFIG_CHARACTERS)
        is_config = isinstance(plain, dict) and type(value) is not dict
        if is_config or len(json.dumps(plain)) <= _MOST_CHARACTERS:
            return plain
    except Exception:
        # The user did not ask for this value, so it is no reason to stop or to warn.
        pass
    return f"<{type(value).__name__}>"
