"""Where the code runs: in Jupyter, in marimo, in another IPython shell, or in none of them."""

import os
import sys
from typing import Any

_PROCESS_ID = os.getpid()


def ipython_shell() -> Any:
    """The running shell, or None. This never imports IPython."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def in_notebook() -> bool:
    """Whether this process is a Jupyter kernel whose front end may draw widgets."""
    kernel = getattr(ipython_shell(), "kernel", None)
    if kernel is None or type(kernel).__module__.startswith("spyder"):
        return False
    # A forked child inherits the kernel's objects, but cannot use its sockets.
    return getattr(getattr(kernel, "session", None), "pid", os.getpid()) == os.getpid()


def running_cell() -> str | None:
    """The id of the notebook's cell that is running, if its front end has said."""
    request = getattr(ipython_shell(), "parent_header", None) or {}
    return str(request.get("metadata", {}).get("cellId") or "") or None


def running_request() -> str | None:
    """What tells apart each execution of a cell, and each message from a widget."""
    request = getattr(ipython_shell(), "parent_header", None) or {}
    return str(request.get("header", {}).get("msg_id") or "") or None


def running_marimo() -> Any:
    """The marimo module if this thread runs a cell of its notebook, or None."""
    marimo = sys.modules.get("marimo")
    # A forked child inherits the cell's context, but must not write to its pipe.
    return (
        marimo if marimo and os.getpid() == _PROCESS_ID and marimo.running_in_notebook() else None
    )


def draws_widgets() -> bool:
    """Whether a dashboard can be displayed."""
    return in_notebook() or running_marimo() is not None
