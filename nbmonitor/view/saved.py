"""The copy of the dashboard that is saved with a notebook."""

from __future__ import annotations

import base64
from typing import TYPE_CHECKING, Any

from nbmonitor import signals
from nbmonitor.errors import warn
from nbmonitor.view.history import History
from nbmonitor.view.page import NO_ORIGIN, Origin, fragment

if TYPE_CHECKING:
    from nbmonitor.store.reader import RunReader

# The same for every run, so that tools which compare a notebook's outputs see no change.
PLAIN_TEXT = "<nbmonitor dashboard>"


def saved_bundle(reader: RunReader) -> dict[str, Any]:
    """The output for a run file, by MIME type."""
    return history_bundle(History.load(reader))


def history_bundle(
    history: History, origin: Origin = NO_ORIGIN, *, with_image: bool = True
) -> dict[str, Any]:
    """The interactive page, and an image for hosts that will not run its script."""
    image = _image(history) if with_image else None
    bundle = {"text/html": fragment(history, origin, image)}
    if image is not None:
        bundle["image/png"] = base64.b64encode(image).decode("ascii")
    return {**bundle, "text/plain": PLAIN_TEXT}


def _image(history: History) -> bytes | None:
    try:
        with signals.deferred():
            from nbmonitor.view.snapshot import snapshot

        return snapshot(history)
    # The page matters more than its stand-in.
    except Exception as error:
        warn(f"The saved dashboard has no image, because drawing it failed: {error!r}")
        return None
