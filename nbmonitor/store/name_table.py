"""The names of a table's columns, which only ever grow: a JSON string on each line."""

import json
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from nbmonitor.store.tables import File, Hdf5Table, TableType

TEXT = TableType("u1", (4096,))


class NameTable:
    """The writer remembers them between commits, and then need not open the table."""

    def __init__(self, file: File, path: str) -> None:
        self._file, self._path = file, path

    @cached_property
    def names(self) -> tuple[str, ...]:
        if known := self._file.labels.get(self._path):
            return known
        lines = self._table.read().tobytes().splitlines()
        return tuple(json.loads(b"[" + b",".join(lines) + b"]"))

    def add(self, names: Iterable[str]) -> None:
        """Append those that are new."""
        every = tuple(dict.fromkeys((*self.names, *names)))
        if text := "".join(f"{json.dumps(name)}\n" for name in every[len(self.names) :]):
            self._table.write((len(self._table),), np.frombuffer(text.encode("ascii"), "u1"))
        self.names = self._file.labels[self._path] = every

    @cached_property
    def _table(self) -> Hdf5Table:
        return Hdf5Table(self._file, self._path, TEXT)
