"""Stand-ins for the file systems that people record to, and h5py in the user's own hands."""

import errno
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import nbmonitor
from nbmonitor import MonitorWarning, open_run
from nbmonitor.store import mirror
from nbmonitor.store.disk import Handle
from nbmonitor.store.reader import RunReader
from tests.store.helpers import run_python, wait_until, write_steps, writer_at
from tests.store.training import Training

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="intercepts Linux's system calls")

# Each mount's type, and what it refuses.
MOUNTS = {
    "Databricks volume": ("fuse", {"random writes", "link"}),
    "the same under another type": ("9p", {"random writes", "link"}),
    "S3 that may overwrite": ("fuse", {"random writes", "link", "rename", "delete"}),
    "S3 that may delete": ("fuse", {"random writes", "link", "rename", "overwrite"}),
    "S3 that may only add": ("fuse", {"random writes", "link", "rename", "overwrite", "delete"}),
    "gcsfuse": ("fuse.gcsfuse", {"link"}),
    "Google Drive": ("fuse.drive", {"link"}),
}


class Mount:
    """A folder whose files reach the `store` only when they are synced or closed."""

    def __init__(self, folder, kind, monkeypatch):
        self.folder, self.uploads, self.is_down = folder, 0, False
        fstype, self.refused = MOUNTS[kind]
        folder.mkdir()
        mounts = [SimpleNamespace(mountpoint=str(folder), fstype=fstype)]
        monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
        for name in ("open", "pwrite", "ftruncate", "fdatasync", "link", "rename", "replace"):
            self._wrap(monkeypatch, name, getattr(self, name, self.rename))
        self._wrap(monkeypatch, "unlink", self.unlink)

    def _wrap(self, monkeypatch, name, check):
        call = getattr(os, name)

        def checked(first, *rest, **options):
            path = os.readlink(f"/proc/self/fd/{first}") if isinstance(first, int) else first
            if self.folder in Path(path).absolute().parents:
                check(Path(path), *rest)
            return call(first, *rest, **options)

        monkeypatch.setattr(os, name, checked)

    def refuse(self, what, code):
        if what in self.refused:
            raise OSError(code, os.strerror(code))

    def open(self, path, flags, *_):
        if flags & (os.O_WRONLY | os.O_RDWR):
            if self.is_down:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            if path.exists():
                self.refuse("overwrite", errno.EPERM)

    def pwrite(self, path, _, offset):
        if offset != path.stat().st_size:
            self.refuse("random writes", errno.EOPNOTSUPP)

    def ftruncate(self, *_):
        self.refuse("random writes", errno.EOPNOTSUPP)

    def fdatasync(self, path):
        self.uploads += path.stat().st_size > 1

    def link(self, *_):
        self.refuse("link", errno.ENOSYS)

    def rename(self, *_):
        self.refuse("rename", errno.ENOSYS)

    def unlink(self, path):
        if path.exists():
            self.refuse("delete", errno.EPERM)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def mount(request, tmp_path, monkeypatch, cache):
    return Mount(tmp_path / "mount", getattr(request, "param", "gcsfuse"), monkeypatch)


def from_another_machine(path):
    """Only what the mount itself holds."""
    copy = Path("downloaded.h5")
    copy.write_bytes(path.read_bytes())
    return open_run(copy)


@pytest.mark.parametrize("mount", [m for m in MOUNTS if "only add" not in m], indirect=True)
def test_a_run_is_recorded_continued_and_set_aside(mount, cache):
    path, first, second = mount.folder / "runs" / "run.h5", Training(), Training(seed=1)
    with first.watch(path) as monitor:
        first.train(monitor, 10)
        state = monitor.state_dict()
        assert from_another_machine(path).series("loss/total").tolist() == first.losses
        first.train(monitor, 10)
    assert monitor.path == path
    first.session(5, path)
    assert from_another_machine(path).series("loss/total").tolist() == first.losses
    first.session(1, None, resume=state)
    second.session(3, path)
    earlier = from_another_machine(path.with_name("run.1.h5"))
    assert earlier.series("loss/total").tolist() == [*first.losses[:10], first.losses[-1]]
    run = from_another_machine(path)
    assert (run.status, run.series("loss/total").tolist()) == ("finished", second.losses)
    assert sorted(file.name for file in path.parent.glob("*.h5")) == ["run.1.h5", "run.h5"]
    assert not list(cache.iterdir())


@pytest.mark.parametrize("mount", ["S3 that may only add"], indirect=True)
def test_a_mount_that_never_replaces_a_file_gets_the_run_at_its_end(mount):
    path, training = mount.folder / "run.h5", Training()
    with training.watch(path) as monitor:
        training.train(monitor, 5)
        assert monitor.run.series("loss/total").tolist() == training.losses
    assert from_another_machine(path).series("loss/total").tolist() == training.losses
    with pytest.warns(MonitorWarning, match=r"run\.1\.h5"):
        monitor = training.session(2, path)
    assert from_another_machine(monitor.path).series("loss/total").tolist() == training.losses


def test_commits_stay_local_and_copies_come_from_time_to_time(mount, monkeypatch):
    monkeypatch.setattr("nbmonitor.store.writer.FLUSH_SECONDS", 0.01)
    path = mount.folder / "run.h5"
    writer = writer_at(path)
    for step in range(1, 11):
        write_steps(writer, step, step)
        wait_until(lambda step=step: RunReader(path).last_step() == step)
    assert (mount.uploads, RunReader(path).status()) == (1, "running")
    with pytest.raises(nbmonitor.RunLockedError, match=str(path)):
        writer_at(path)
    monkeypatch.setattr(mirror, "SHORTEST_SECONDS", 0.01)
    writer.flush()
    write_steps(writer, 11, 12)
    wait_until(lambda: from_another_machine(path).info["last_step"] == 12)


def test_another_machine_sees_a_fresh_copy_as_running_and_an_old_one_as_killed(mount, monkeypatch):
    path = mount.folder / "run.h5"
    with Training().watch(path):
        monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")
        monkeypatch.setattr(mirror, "newest_copy", lambda path: path)
        assert open_run(path).status == "running"
        os.utime(path, (0, path.stat().st_mtime - 3600))
        assert open_run(path).status == "killed"


def left_behind(mount):
    """Steps 1 to 5 on the mount, and 1 to 9 in the working copy of a writer that has gone."""
    path = mount.folder / "run.h5"
    writer = writer_at(path)
    write_steps(writer, 1, 5)
    writer.flush()
    mount.is_down = True
    write_steps(writer, 6, 9)
    writer.close()
    (problem,) = writer.take_problems()
    assert str(mirror.working_copy(path)) in problem
    writer.abandon()
    mount.is_down = False
    return path


@pytest.mark.parametrize("mount", ["gcsfuse", "Google Drive"], indirect=True)
def test_what_never_got_across_is_read_here_and_goes_with_the_next_writer(mount):
    path = left_behind(mount)
    assert (RunReader(path).last_step(), from_another_machine(path).info["last_step"]) == (9, 5)
    writer_at(path).close()
    assert from_another_machine(path).info["last_step"] == 9


def test_a_copy_never_replaces_another_machines_work(mount):
    path = left_behind(mount)
    theirs = Training().session(3, "theirs.h5").path.read_bytes()
    path.write_bytes(theirs)
    assert RunReader(path).last_step() == 3
    with pytest.warns(MonitorWarning, match=r"is now .*run\.1\.h5"):
        writer = writer_at(path, "create_append_nocheck")
    assert (writer.last_step, RunReader(path.with_name("run.1.h5")).last_step()) == (3, 9)
    writer.flush()
    path.write_bytes(theirs)
    write_steps(writer, 4, 4)
    writer.close()
    assert (path.read_bytes(), writer.path.name) == (theirs, "run.2.h5")


@pytest.mark.parametrize("hides_size", [False, True])
def test_an_nfs_reader_that_meets_parts_of_two_commits_looks_again(path, monkeypatch, hides_size):
    """A client keeps what it has read until the file is opened again."""
    states = []
    for resume, offset in ((None, 0), (1000, 1)):
        writer = writer_at(path, resume=resume)
        write_steps(writer, writer.last_step + 1, 3000 + 2000 * offset, offset=offset)
        writer.close()
        states.append(path.read_bytes())
    allowed = [[s / 2 + n * (s > 1000) for s in range(1, 3001 + 2000 * n)] for n in (0, 1)]
    reader, read, size = RunReader(path), Handle.read, Handle.size

    def cached_read(handle, offset, length):
        pages, reads = vars(handle).setdefault("pages", {}), next(countdown, None)
        if reads == 0:
            path.write_bytes(states[1])
        first, last = offset // 4096, (offset + length - 1) // 4096
        for page in range(first, last + 1):
            pages.setdefault(page, read(handle, page * 4096, 4096))
        return b"".join(pages[page] for page in range(first, last + 1))[offset % 4096 :][:length]

    monkeypatch.setattr(Handle, "read", cached_read)
    if hides_size:
        monkeypatch.setattr(Handle, "size", lambda self: vars(self).setdefault("n", size(self)))
    seen = set()
    for moment in range(70):
        path.write_bytes(states[0])
        countdown = iter(range(moment, -1, -1))
        seen.add(allowed.index(reader.series("loss").values.tolist()))
    assert seen == {0, 1}


def test_on_macos_a_sync_goes_through_to_the_drive(path, monkeypatch):
    import fcntl

    calls, call = [], fcntl.fcntl
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", -51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda *a: calls.append("full") if a[1] < 0 else call(*a))
    monkeypatch.setattr(os, "fdatasync", lambda _: calls.append("plain"))
    writer_at(path).close()
    assert set(calls) == {"full"}


def test_reading_training_and_forking_inside_an_h5py_callback_never_wait_for_the_writer():
    run_python("""
        import faulthandler, os, time, h5py, nbmonitor
        from tests.store.training import Training

        faulthandler.dump_traceback_later(100, exit=True)
        nbmonitor.watch
        sys.modules["nbmonitor.store.writer"].FLUSH_SECONDS = 0.01
        training = Training()
        monitor = training.watch()
        training.train(monitor, 2)
        monitor.flush()

        def visit(name, item):
            training.train(monitor, 2)
            time.sleep(0.1)  # The writer is now waiting for h5py.
            assert nbmonitor.open_run("run.h5").series("loss/total").tolist() == training.losses[:2]
            monitor.flush()
            os.waitpid(os.fork() or os._exit(0), 0)
            Training(seed=1).session(3, "inner.h5")

        with h5py.File("data.h5", "w") as file:
            file["x"] = 1
            file.visititems(visit)
        assert monitor.run.series("loss/total").tolist() == training.losses
    """)
    assert open_run("inner.h5").info["last_step"] == 3
