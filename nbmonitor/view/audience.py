"""Notices that a page has connected to this kernel, which no page can tell a busy kernel."""

import contextlib
from time import monotonic, thread_time

import psutil

from nbmonitor.hosts import ipython_shell

# Listing sockets takes milliseconds, or far longer on a machine with many users. It also waits for
# the GIL after each file, which holds up the writer's thread.
_CPU_SHARE, _WALL_SHARE = 0.002, 0.1


class Audience:
    """A Jupyter server opens a connection to the kernel's output port for each page's socket."""

    def __init__(self) -> None:
        application = getattr(getattr(ipython_shell(), "kernel", None), "parent", None)
        self._port = getattr(application, "iopub_port", None)
        self._peers: set[object] | None = None
        self._rests_until = 0.0

    def has_grown(self) -> bool:
        """Whether there is a connection that there was not at the last call."""
        if self._port is None or (began := monotonic()) < self._rests_until:
            return False
        known, process, used = self._peers, psutil.Process(), thread_time()
        # psutil 6 renamed it, and Colab has 5.9.
        listed = getattr(process, "net_connections", None) or process.connections
        with contextlib.suppress(psutil.Error, OSError):
            self._peers = {it.raddr for it in listed("tcp") if it.laddr[1:] == (self._port,)}
        rest = max((thread_time() - used) / _CPU_SHARE, (monotonic() - began) / _WALL_SHARE)
        self._rests_until = began + rest
        return known is not None and not known.issuperset(self._peers or ())
