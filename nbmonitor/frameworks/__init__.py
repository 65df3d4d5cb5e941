"""The private parts of `nbmonitor.lightning` and `nbmonitor.huggingface`."""
