import pytest

from nbmonitor.store import disk, locks, writer


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.h5"


@pytest.fixture
def only_explicit_flushes(monkeypatch):
    monkeypatch.setattr(writer, "FLUSH_SECONDS", 3600)


@pytest.fixture(params=["native", "portable"])
def platform(request, monkeypatch):
    """Also run a test as other systems would: `flock`, no pwrite, no moving of open files."""
    if request.param == "portable":
        if not hasattr(locks, "WholeFileLocks"):
            pytest.skip("this system's own path is the portable one")
        monkeypatch.setattr(locks, "mechanism", locks.WholeFileLocks())
        monkeypatch.setattr(disk, "CAN_MOVE_OPEN_FILES", False)
        for name in ("pread", "pwrite", "fdatasync"):
            monkeypatch.delattr(f"os.{name}", raising=False)
    return request.param


@pytest.fixture(autouse=True)
def _close_writers():
    yield
    writer._close_all()
