"""The self-contained dashboard: HTML that needs no kernel and no network."""

import base64
import html
import json
import time
import uuid
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from nbmonitor.view import wire
from nbmonitor.view.bundle import bundle
from nbmonitor.view.digest import digest
from nbmonitor.view.evaluation_feed import PASS_FRAMES, SAVED_BYTES, EvaluationFeed
from nbmonitor.view.evaluation_history import SPREAD_BYTES
from nbmonitor.view.feed import Feed
from nbmonitor.view.history import History
from nbmonitor.view.media_feed import MEDIA_FRAMES, MediaFeed

# With base64, the script and the picture, this makes 3 MB. Media get what the rest leave of it.
_DATA_BYTES = 1_850_000
_LEAST_MEDIA_BYTES = 200_000

# nbconvert's sanitiser makes text of scripts and pictures, and drops every style. Its stylesheet
# then hides what has this class.
_UNLESS_SANITISED = '<div class="jp-LastModified-hidden" style="display: block">'

_DOCUMENT = """<!doctype html>
<html lang="en" data-nbmonitor-page>
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{title} · nbmonitor</title>
</head>
<body style="margin: 0">
{body}
</body>
</html>
"""


class Origin(NamedTuple):
    """The widget that a copy succeeds, the cell that showed it, and the run's file."""

    view_id: str | None = None
    cell: str | None = None
    path: str | None = None


NO_ORIGIN = Origin()


def fragment(
    history: History,
    origin: Origin = NO_ORIGIN,
    image: bytes | None = None,
    pass_bytes: int = SAVED_BYTES,
) -> str:
    """HTML for a cell's output. The PNG `image` shows wherever the script does not run."""
    frames = Feed(history).numbers(force=True)
    frames |= EvaluationFeed(history.passes, pass_bytes).frames(0, force=True)
    if history.media.names:
        room = max(_DATA_BYTES - len(zlib.compress(b"".join(frames.values()))), _LEAST_MEDIA_BYTES)
        frames |= MediaFeed(history.media, room).frames(0, force=True)
    picture = ""
    if image is not None:
        source, name = f"data:image/png;base64,{_base64(image)}", html.escape(history.name)
        picture = f'<img src="{source}" alt="Charts of {name}" style="max-width: 100%">'
    return _copy(history, frames, origin, picture, is_standby=False)


def standby(history: History, frames: Mapping[str, bytes], origin: Origin) -> str:
    """A copy of a live widget's `frames`, which stays hidden while the page has that widget."""
    if sum(map(len, frames.values())) > _DATA_BYTES:
        left_out = {*MEDIA_FRAMES, *PASS_FRAMES}
        frames = {name: frame for name, frame in frames.items() if name not in left_out}
    return _copy(history, frames, origin, "", is_standby=True)


def document(history: History) -> str:
    """A whole page."""
    return whole_page(history.name, fragment(history, pass_bytes=SPREAD_BYTES))


def embed(frame: bytes, summary: str, picture: str = "", standby_for: str | None = None) -> str:
    """HTML that shows `picture` and `summary` until its script has drawn what `frame` describes.

    Users' names are inside the compressed frame, so no parser can take them for markup.
    """
    key = uuid.uuid4().hex
    exports, script = bundle()
    # The training thread waits for a standby copy.
    data = _base64(zlib.compress(frame, 1 if standby_for else 6))
    arguments = f'"{key}", document.currentScript, {json.dumps(standby_for)}, "{data}"'
    call = f"{exports}.showCopy({arguments});"
    rich = f"{_UNLESS_SANITISED}{picture}<script>\n{script}\n{call}\n</script></div>"
    return f'<div data-nbmonitor-copy="{key}">{rich}{summary}</div>'


def whole_page(title: str, body: str) -> str:
    return _DOCUMENT.format(title=html.escape(title), body=body)


def _copy(
    history: History, frames: Mapping[str, bytes], origin: Origin, picture: str, *, is_standby: bool
) -> str:
    """js/src/copy.ts reads the frame."""
    made = time.time()
    about = {"viewId": origin.view_id, "cell": origin.cell, "path": origin.path, "made": made}
    frame = wire.nest({"view": "run", **about}, frames)
    summary = digest(history, made, origin.path)
    return embed(frame, summary, picture, origin.view_id if is_standby else None)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode("ascii")
