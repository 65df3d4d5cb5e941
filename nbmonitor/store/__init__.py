"""Run files. docs/file-format.md describes the bytes, and docs/run-files.md the behaviour.

From the bottom up: `disk` and `locks` hide the platform; `journal` makes a set of writes atomic;
`tables` is HDF5 over the journal; `layout` and `tensors` put records in tables; `snapshot` and
`run_file` are one consistent read and one commit; `reader` and `writer` are what the rest uses.
"""
