"""The modes of opening a path: whether it gets a new run or continues its own."""

import errno
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from nbmonitor.errors import ModelMismatchError, RunFileError, unknown_name
from nbmonitor.records import NO_EPOCH
from nbmonitor.store import disk, layout
from nbmonitor.store.layout import EntryLine, Section
from nbmonitor.store.names import free_path, location_hint
from nbmonitor.store.run_file import LockedFile, RunFile, empty_run, new_file_beside
from nbmonitor.store.tables import File

MODES = ("auto", "create", "append", "create_or_append", "create_append_nocheck")

Shapes = Mapping[str, tuple[int, ...] | None]

_DIFFERENCES_SHOWN = 10


@dataclass(frozen=True)
class OpenRequest:
    """What `open_writer` was asked for. Errors name `path`, even where a copy of it is opened."""

    path: Path
    mode: str
    resume: int | None
    run_id: str | None
    shapes: Shapes | None
    fingerprint: Callable[[], str]
    first_step: int
    # The id that a new run gets.
    new_id: str
    # Whether this process has already watched these very modules at this path.
    same_model: bool
    # From this one on, what was logged at the user's own steps is set aside.
    purge_step: int | None

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise ValueError(unknown_name("mode", self.mode, MODES))
        if self.resume is not None and self.resume < 0:
            raise ValueError(f"resume is the last step to keep, 0 or more, not {self.resume}.")


@dataclass(frozen=True)
class OpenedRun:
    """A file that is ready for the step after `last_step`, and has rows up to `stored_step`."""

    file: RunFile
    continued: bool
    last_step: int
    stored_step: int
    last_epoch: int = NO_EPOCH
    renamed_to: Path | None = None


def open_run_file(path: Path, request: OpenRequest) -> OpenedRun:
    try:
        return _open(path, request)
    except FileExistsError:
        if request.mode == "create":
            raise
        # Another process made the file while we were making ours.
        return _open(path, request)


def _open(path: Path, request: OpenRequest) -> OpenedRun:
    if request.mode == "create" and path.is_file() and path.stat().st_size:
        raise _already_exists(request.path)
    try:
        locked_file = LockedFile(path)
    except FileNotFoundError:
        _require_nothing_to_continue(request)
        path.parent.mkdir(parents=True, exist_ok=True)
        return _create(path, request, None)
    try:
        if not locked_file.handle.size():
            _require_nothing_to_continue(request)
            return _create(path, request, locked_file)
        if request.mode == "create":
            raise _already_exists(request.path)
        file = RunFile(locked_file)
        if _continues(file, request):
            if locked_file.handle.stat().st_nlink > 1 and disk.CAN_MOVE_OPEN_FILES:
                file = _unshared(file)
                locked_file = file.locked_file
            return _continue(file, request)
        file.apply_journal()
        return _create(path, request, locked_file)
    except BaseException:
        locked_file.release()
        raise


def _already_exists(path: Path) -> FileExistsError:
    advice = 'mode="create" needs a new path. Choose one, or continue with mode="append". Found'
    return FileExistsError(errno.EEXIST, advice, str(path))


def _require_nothing_to_continue(request: OpenRequest) -> None:
    if request.mode == "append":
        advice = 'mode="append" needs a run to continue; "create_or_append" would start one'
    elif (request.resume or request.run_id) and not request.first_step:
        advice = "resume= needs the run's file. Give its path, or leave out resume= to start afresh"
    else:
        return
    raise FileNotFoundError(errno.ENOENT, f"{advice}. There is no run at", str(request.path))


def _create(path: Path, request: OpenRequest, old: LockedFile | None) -> OpenedRun:
    """Start a run at `path`, in place of the empty file or earlier run that `old` holds."""
    renamed_to = None
    # The new file comes first, so that a full disk leaves the old one where it is.
    with new_file_beside(path, empty_run(request.new_id)) as new:
        if old is not None and not old.handle.size():
            if not disk.CAN_MOVE_OPEN_FILES:
                old.release()
            new.move(path, os.replace)
        else:
            renamed_to = None if old is None else _set_aside(old, path)
            # Left open, it would stay tied to its temporary name, which NFS then cannot remove.
            new.reopen_at(path, disk.move_without_replacing)
        file = RunFile(new)
    if old is not None:
        old.release()
    return OpenedRun(file, False, request.first_step, request.first_step, renamed_to=renamed_to)


def _set_aside(locked_file: LockedFile, path: Path) -> Path:
    target = free_path(path)
    locked_file.move(target, disk.move_without_replacing)
    return target


def _unshared(file: RunFile) -> RunFile:
    """A copy in the file's place, so that a backup made of hard links stays as it is."""
    with new_file_beside(file.path, file.contents()) as new:
        new.move(file.path, os.replace)
        copy = RunFile(new)
    file.locked_file.release()
    return copy


def _continues(file: RunFile, request: OpenRequest) -> bool:
    """Whether to continue the run rather than set it aside. Raises if neither is right."""
    path = request.path
    if request.run_id not in (None, file.identity.run_id):
        hint = location_hint(path, str(request.run_id))
        raise RunFileError(
            f"{path} holds another run than the one that resume= was saved from."
            f"{hint} Give that run's path, or leave out resume=."
        )
    if request.mode == "create_append_nocheck":
        return True
    if (shapes := request.shapes) is None:
        return request.mode != "auto" or request.resume is not None
    if request.resume is None and file.read(_is_only_a_writers):
        return True
    differences = file.read(lambda tables: differences_from(tables, shapes, request.resume))
    if request.mode == "auto" and request.resume is None:
        began_with, ended_with = file.read(_first_fingerprint), file.read(_last_fingerprint)
        # New modules with the weights that the run began with: a seeded script runs from the top.
        is_repeat = began_with == ended_with and not request.same_model
        return not (differences or is_repeat) and ended_with == request.fingerprint()
    if differences:
        count = len(differences)
        shown = "".join(f"\n  {difference}" for difference in differences[:_DIFFERENCES_SHOWN])
        more = f"\n  and {count - _DIFFERENCES_SHOWN} more" if count > _DIFFERENCES_SHOWN else ""
        raise ModelMismatchError(
            f"{path} was recorded from another model. "
            f"{count} {'parameter differs' if count == 1 else 'parameters differ'}:{shown}{more}\n"
            'Record to another path, or continue all the same with mode="create_append_nocheck".'
        )
    return True


def _is_only_a_writers(file: File) -> bool:
    """Whether nothing but `SummaryWriter`s has recorded here. A model then joins their run."""
    sessions = Section(file).entries("session").between()
    return bool(sessions) and all(json.loads(line.text).get("writer") for line in sessions)


def _first_fingerprint(file: File) -> str | None:
    return _fingerprint_in(next(iter(Section(file).entries("session").between()), None))


def _last_fingerprint(file: File) -> str | None:
    return _fingerprint_in(Section(file).entries("status").latest())


def _fingerprint_in(line: EntryLine | None) -> str | None:
    fingerprint: str | None = None if line is None else json.loads(line.text).get("fingerprint")
    return fingerprint


def _recorded_shapes(file: File, resume: int | None) -> Shapes | None:
    models = Section(file).entries("model")
    lines = [] if resume is None else models.between(last=resume)
    line = lines[-1] if lines else models.latest()
    if line is None:
        return None
    return {
        parameter["name"]: None if parameter.get("shape") is None else tuple(parameter["shape"])
        for parameter in json.loads(line.text).get("parameters", ())
    }


def differences_from(file: File, current: Shapes, resume: int | None) -> list[str]:
    """How these parameters differ from those of the run, as it was at step `resume` or is now."""
    if (recorded := _recorded_shapes(file, resume)) is None:
        return []
    found = []
    for name in {**recorded, **current}:
        if name not in current:
            found.append(f"{name} is in the file but not in the model")
        elif name not in recorded:
            found.append(f"{name} is in the model but not in the file")
        elif None not in (recorded[name], current[name]) and recorded[name] != current[name]:
            found.append(f"{name} is {recorded[name]} in the file and {current[name]} in the model")
    return found


def _continue(file: RunFile, request: OpenRequest) -> OpenedRun:
    resume = request.resume
    stored_step = file.read(lambda tables: Section(tables).last_step())
    step = stored_step if resume is None else resume
    file.edit(lambda tables: layout.supersede_after(tables, step, resuming=resume is not None))
    if (first := request.purge_step) is not None:
        file.edit(lambda tables: layout.supersede_own_from(tables, first))
    return OpenedRun(file, True, step, stored_step, file.read(_last_epoch))


def _last_epoch(file: File) -> int:
    """The latest epoch, even if steps outside `epochs` have followed it."""
    clock, block = Section(file).clock(), 1 << 16
    for stop in range(len(clock), 0, -block):
        epochs = clock.read(range(max(stop - block, 0), stop))["epoch"]
        if len(epochs := epochs[epochs != NO_EPOCH]):
            return int(epochs[-1])
    return NO_EPOCH
