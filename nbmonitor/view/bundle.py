"""The built front end, wrapped so that a page runs it once however many views it has."""

import functools
import hashlib
from importlib import resources
from typing import NamedTuple


class Bundle(NamedTuple):
    """`script` leaves the exports of js/src/main.ts in the JavaScript expression `exports`."""

    exports: str
    script: str


@functools.cache
def bundle() -> Bundle:
    source = (resources.files("nbmonitor") / "static/dashboard.js").read_text(encoding="utf-8")
    # Named by its content, because a notebook may hold outputs that another version saved.
    exports = f"globalThis.nbmonitor_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
    return Bundle(exports, f"{exports} ??= (() => {{\n{source}\nreturn nbmonitor;\n}})();")
