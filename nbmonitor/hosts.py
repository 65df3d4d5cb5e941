"""Where the code runs: in a notebook, another IPython shell, or neither."""

import os
import sys
from typing import Any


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
