"""The self-contained dashboard: HTML that needs no kernel and no network."""

import base64
import html
import uuid
import zlib

from nbmonitor.view import wire
from nbmonitor.view.bundle import bundle
from nbmonitor.view.feed import Feed
from nbmonitor.view.history import History
from nbmonitor.view.media_feed import MediaFeed

# With base64, the script and the picture, this makes 3 MB. Media get what the rest leave of it.
_DATA_BYTES = 1_850_000
_LEAST_MEDIA_BYTES = 200_000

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


def fragment(history: History, *, view_id: str | None = None, image: bytes | None = None) -> str:
    """HTML for a cell's output.

    It takes over the tab and zoom of the widget with the same `view_id`. The PNG `image` shows
    wherever the script does not run.
    """
    name = html.escape(history.name)
    if image is None:
        fallback = f"<p>The dashboard of {name} needs JavaScript, and a trusted notebook.</p>"
    else:
        source = f"data:image/png;base64,{_base64(image)}"
        fallback = f'<img src="{source}" alt="Charts of {name}" style="max-width: 100%">'
    frames = Feed(history).numbers(force=True)
    if history.media.names:
        room = max(_DATA_BYTES - len(zlib.compress(b"".join(frames.values()))), _LEAST_MEDIA_BYTES)
        frames |= MediaFeed(history.media, room).frames(0, force=True)
    return embed(wire.nest({"view": "run", "viewId": view_id}, frames), fallback)


def document(history: History) -> str:
    """A whole page."""
    return whole_page(history.name, fragment(history))


def embed(frame: bytes, fallback: str) -> str:
    """HTML that shows `fallback` until its script has drawn the view that `frame` describes.

    Users' names are inside the compressed frame, so no parser can take them for markup.
    """
    key = uuid.uuid4().hex
    exports, script = bundle()
    call = (
        f'{exports}.showCopy("{key}", document.currentScript, "{_base64(zlib.compress(frame))}");'
    )
    return f'<div data-nbmonitor-copy="{key}">{fallback}<script>\n{script}\n{call}\n</script></div>'


def whole_page(title: str, body: str) -> str:
    return _DOCUMENT.format(title=html.escape(title), body=body)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode("ascii")
