"""Recording: `watch` and the `Monitor` that it returns."""

from nbmonitor.monitor.interface import Monitor, watch

__all__ = ["Monitor", "watch"]
