"""The recovery of a run whose file is moved, deleted or overwritten while it is being recorded."""

import contextlib
import functools
import math
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from nbmonitor.errors import NbmonitorError, RunLockedError
from nbmonitor.store import backlog, mirror
from nbmonitor.store.backlog import PendingRecord
from nbmonitor.store.layout import Section
from nbmonitor.store.mirror import Mirror
from nbmonitor.store.run_file import LockedFile, RunFile, empty_run, place
from nbmonitor.store.tables import DamageError

# What a file needs, if it has to go on without the run's earlier records.
_DESCRIPTION = ("session", "model", "status")
# A file that is deleted after its last step was no longer wanted. File times are a little early.
GRACE_SECONDS = 0.02
_FAILURES = (OSError, NbmonitorError, DamageError)


class RecoveringFile:
    """For the writer's thread. `report(subject, message)` tells the user what became of a file."""

    def __init__(
        self,
        file: RunFile,
        copies: Mirror | None,
        last_step: int,
        report: Callable[[str, str], None],
    ) -> None:
        self._file, self._mirror, self._report = file, copies, report
        self._last_step = last_step
        self._description: dict[str, PendingRecord] = {}
        # Each of these entries describes other series, so none replaces the one before.
        self._schema: list[PendingRecord] = []
        # Goes ahead of the next commit's records.
        self._preface: list[PendingRecord] = []
        self._sent = False
        self._worked_at, self._deleted_at = -math.inf, math.inf
        # A deleted file comes back once work has ended this much later than the deletion.
        self.grace = GRACE_SECONDS

    @property
    def path(self) -> Path:
        """Where users find the run."""
        return self._mirror.path if self._mirror else self._file.path

    @property
    def run_id(self) -> str:
        return self._file.identity.run_id

    @property
    def working_path(self) -> Path:
        """The file that gets the commits."""
        return self._file.path

    @property
    def is_up_to_date(self) -> bool:
        """Whether the path has every commit."""
        return self._mirror is None or self._sent

    def commit(self, items: Sequence[PendingRecord]) -> None:
        """Commit all of `items`, or raise and commit none."""
        times = (item.clock["time"][-1] for item in reversed(items) if item.clock is not None)
        self.note_work(next(times, -math.inf))
        if self._file.is_as_left():
            self.find_file()
        else:
            self._after_overwriting()
        try:
            self._edit(self._file, self._preface, items)
        except DamageError as error:
            self._start_again(f"was damaged ({error})")
            self._edit(self._file, self._preface, items)
        except OSError as error:
            if self._mirror or not mirror.is_unsupported(error):
                raise
            self._record_locally()
            self._edit(self._file, self._preface, items)
        self._preface, self._sent = [], False
        for item in items:
            if item.clock is not None:
                self._last_step = int(item.clock["step"][-1])
            elif item.entry and item.entry[0] in _DESCRIPTION:
                self._description[item.entry[0]] = item
            elif item.entry and item.entry[0] == "series":
                self._schema.append(item)

    def note_work(self, ended_at: float) -> None:
        """A step or a pass has ended at this Unix time."""
        self._worked_at = max(self._worked_at, ended_at)

    def find_file(self) -> None:
        """Follow a file that has moved, and bring back one that was deleted in mid-run."""
        if not self._file.locked_file.handle.is_at(self._file.path):
            self._after_moving()

    def copy_across(self, *, now: bool, last: bool) -> None:
        """Bring the path up to date with a working copy, if that is due."""
        copies, path = self._mirror, self.path
        if copies is None or self._sent or not (now or time.monotonic() >= copies.due):
            return
        if last or copies.probe() != "never":
            copies.send(self._file.contents())
            self._sent = True
        if self.path != path:
            self._report("taken", f"{path} holds another file, so the run is in {self.path}.")

    def close(self) -> None:
        """Unlock the file. A working copy stays only if the path lacks some of it."""
        self._file.close()
        if self._mirror and self._sent:
            self._mirror.discard()

    def save_elsewhere(self, items: Sequence[PendingRecord]) -> Path | None:
        """Commit `items` on another disk: after a copy of the run, or else in a file of their own.

        Returns that file, which is the run's from now on, or None if no disk has room.
        """
        if self._mirror and not items:
            return self._file.path
        path, gap = self.path, self._lost(1, f"are in {self.path}, which took no more")
        for whole in (True, False):
            for target in _spare_places(path, whole=whole):
                preface = self._preface if whole else [*self._introduction(), *gap]
                contents = self._file.contents() if whole else empty_run(uuid.uuid4().hex)
                if file := self._try_to_save(contents, target, preface, items):
                    self._switch_to(file)
                    self._mirror = None
                    if file.path == mirror.working_copy(path):
                        with contextlib.suppress(OSError):
                            Mirror(path, file.path).note_base()
                    return file.path
        return None

    def _try_to_save(
        self,
        contents: Iterable[bytes],
        target: Path,
        preface: list[PendingRecord],
        items: Sequence[PendingRecord],
    ) -> RunFile | None:
        with contextlib.suppress(*_FAILURES), contextlib.ExitStack() as on_failure:
            file = place(contents, target)
            on_failure.callback(file.path.unlink)
            on_failure.callback(file.close)
            self._edit(file, preface, items)
            on_failure.pop_all()
            return file
        return None

    def _edit(
        self, file: RunFile, preface: list[PendingRecord], items: Sequence[PendingRecord]
    ) -> None:
        file.edit(functools.partial(backlog.store, [*preface, *items]))

    def _after_moving(self) -> None:
        """The path no longer leads to our file. We can still read all of it, as it is open."""
        path, handle = self._file.path, self._file.locked_file.handle
        if mirror.stamp(path) == mirror.stamp_of(handle):
            # An exact copy has taken its place. If that is locked, the inode numbers mislead.
            with contextlib.suppress(RunLockedError):
                self._switch_to(_reopened(path))
        elif self._mirror is None and (moved := handle.moved_to()):
            handle.path = moved
            self._report(f"moved {moved}", f"{path} was moved, and the run goes on in {moved}.")
        else:
            # Our own writes to the nameless file move this time on.
            self._deleted_at = min(self._deleted_at, handle.stat().st_ctime)
            is_wanted = self._worked_at >= self._deleted_at + self.grace
            if not (is_wanted or self._mirror or path.exists()):
                return
            self._switch_to(place(self._file.contents(), path))
            if self._mirror is None:
                fate = "deleted" if self.path == path else "replaced"
                message = f"{path} was {fate} in mid-run. The whole run is back in {self.path}."
                self._report(f"{fate} {self.path}", message)

    def _after_overwriting(self) -> None:
        """Another program has written to our file. It may have left our run in it."""
        path, run_id = self._file.path, self.run_id
        self._file.close()
        with contextlib.suppress(*_FAILURES), contextlib.ExitStack() as otherwise:
            file = _reopened(path)
            otherwise.callback(file.close)
            if file.identity.run_id == run_id:
                stored = file.read(lambda tables: Section(tables).last_step())
                otherwise.pop_all()
                gap = self._lost(stored + 1, "were overwritten")
                self._file, self._preface = file, [*self._schema, *gap]
                if gap:
                    message = f"{path} was overwritten with an earlier copy, up to step {stored}."
                    self._report("earlier copy", f"{message} The run goes on there.")
                return
        self._start_again("was overwritten")

    def _start_again(self, fate: str) -> None:
        """Go on in a new file, and leave what is at the path as it is."""
        path = self.path
        # Unlocked, so that it can be replaced if it is empty.
        self._file.close()
        self._file = place(empty_run(uuid.uuid4().hex), self._file.path)
        if self._mirror:
            self._mirror.note_base("")
        gap = self._lost(1, f"were in {path.name}, which {fate}")
        self._preface = [*self._introduction(), *gap]
        message = f"{path} {fate} in mid-run. The steps after {self._last_step} go to {self.path}."
        self._report(f"{fate} {self.path}", message)

    def _record_locally(self) -> None:
        copies = mirror.for_path(self.path)
        self._switch_to(place(self._file.contents(), copies.working))
        self._mirror = Mirror(copies.path, self._file.path)
        self._mirror.note_base()

    def _switch_to(self, file: RunFile) -> None:
        old, self._file, self._deleted_at = self._file, file, math.inf
        old.close()

    def _introduction(self) -> list[PendingRecord]:
        return [*self._description.values(), *self._schema]

    def _lost(self, first: int, fate: str) -> list[PendingRecord]:
        if first > self._last_step:
            return []
        return [backlog.gap("steps", first, self._last_step, f"These steps {fate}.")]


def _reopened(path: Path) -> RunFile:
    locked_file = LockedFile(path)
    try:
        return RunFile(locked_file)
    except BaseException:
        locked_file.release()
        raise


def _spare_places(path: Path, *, whole: bool) -> Iterator[Path]:
    """A whole run goes where `open_run` and the next `watch` of its path will find it."""
    name = path.name if whole else f"{path.stem}.rest{path.suffix}"
    yield mirror.working_copy(path).with_name(name)
    with contextlib.suppress(OSError):
        folder = Path(tempfile.mkdtemp(prefix="nbmonitor-"))
        yield folder / name
        folder.rmdir()
