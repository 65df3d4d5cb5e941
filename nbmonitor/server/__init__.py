"""`nbmonitor serve`: the runs at a path, live in a browser. Nothing here imports torch."""
