"""The opening of a path for recording: in place, or in a working copy where it has to be."""

import dataclasses
import os
from pathlib import Path

from nbmonitor.errors import RunLockedError, warn
from nbmonitor.store import mirror, snapshot
from nbmonitor.store.disk import Handle, open_file
from nbmonitor.store.mirror import Mirror
from nbmonitor.store.modes import OpenedRun, OpenRequest, open_run_file
from nbmonitor.store.run_file import LockedFile, locked_error, new_file_beside


def open_for_recording(request: OpenRequest) -> tuple[OpenedRun, Mirror | None]:
    """The run's file, and the mirror if that is a working copy."""
    path = request.path
    _copy_back(path)
    if not mirror.is_object_store(path):
        try:
            return open_run_file(path, request), None
        except OSError as error:
            if not mirror.is_unsupported(error):
                raise
    copies = mirror.for_path(path)
    try:
        return _open_working_copy(copies, request), copies
    except RunLockedError:
        raise locked_error(path) from None
    except BaseException:
        copies.discard()
        raise


def _copy_back(path: Path) -> None:
    """Copy across what an earlier process could not, as it was killed or the disk was full."""
    copies = Mirror(path, mirror.working_copy(path))
    if not os.path.exists(copies.working):
        return
    try:
        locked_file = LockedFile(copies.working)
    except RunLockedError:
        raise locked_error(path) from None
    try:
        if mirror.stamp_of(locked_file.handle) not in ("", mirror.stamp(path)):
            copies.send(locked_file.handle.parts())
    finally:
        locked_file.release()
    copies.discard()
    if copies.path != path:
        warn(f"An earlier run of {path} had not been copied there. It is now {copies.path}.")


def _open_working_copy(copies: Mirror, request: OpenRequest) -> OpenedRun:
    copies.note_base()
    if copies.path.exists():
        with open_file(copies.path) as source:
            if source.size():
                if request.mode != "create":
                    # So that an error names the user's path.
                    snapshot.identify(source)
                with new_file_beside(copies.working, source.parts()) as copy:
                    copy.reopen_at(copies.working, os.replace)
                copy.release()
    copies.probe()
    opening = open_run_file(copies.working, request)
    if (earlier := opening.renamed_to) is None:
        return opening
    try:
        with Handle(earlier) as handle:
            return dataclasses.replace(opening, renamed_to=copies.set_aside(handle.parts()))
    except BaseException:
        opening.file.close()
        raise
    finally:
        earlier.unlink()
