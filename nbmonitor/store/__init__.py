"""Run files. docs/file-format.md describes the bytes, and docs/run-files.md the behaviour.

From the bottom up: `disk` and `locks` hide the platform; `journal` makes a set of writes atomic;
`tables` is HDF5 over the journal, and `checksums` checks the bytes in between; `layout` and
`tensors` put records in tables; `snapshot` and `run_file` are one consistent read and one commit;
`modes`, `opening` and `file` decide which file gets the commits, at first and from then on, with
a `mirror` where that cannot be the user's; `reader` and `writer` are what the rest uses.
"""
