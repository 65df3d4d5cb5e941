"""However a run ends, it has all its steps, and its status is true."""

import concurrent.futures
import contextlib
import json
import os
import subprocess
import sys
import weakref

import pytest
import torch
from tqdm import tqdm

from nbmonitor import open_run
from tests.store.helpers import ROOT
from tests.store.training import Training

FORK = "multiprocessing.get_context('fork')"
PROCESS = """
    if __name__ == "__main__":
        worker = multiprocessing.get_context({!r}).Process(target=trial, args=(NAME, {}))
        worker.start(), worker.join()
        sys.exit(worker.exitcode)
"""
POOL = f"with {FORK}.Pool(1) as pool: pool.starmap(trial, [(NAME, {{}})])"
EXECUTOR = f"""
    with concurrent.futures.ProcessPoolExecutor(1, {FORK}) as pool:
        pool.submit(trial, NAME, {{}}).result()
"""
JOBLIB = """
    from joblib import Parallel, delayed
    Parallel(2, backend="multiprocessing")(delayed(trial)(name) for name in (NAME, "other task"))
"""
SPAWN = """
    import torch
    torch.multiprocessing.start_processes(rank, (NAME, {}), start_method="fork")
"""
# A program, its exit code, and the run's status and error.
PROGRAMS = {
    "exit 0": ("trial(NAME); sys.exit(0)", 0, "finished", None),
    "exit 0 in the loop": ("trial(NAME, SystemExit())", 0, "finished", None),
    "exit 1": ("trial(NAME); sys.exit(1)", 1, "failed", "SystemExit: 1"),
    "exit in the loop": ("trial(NAME, SystemExit('NaN'))", 1, "failed", "SystemExit: NaN"),
    "exit of main": ("sys.exit(trial(NAME) or 2)", 2, "failed", "SystemExit: 2"),
    "raised exit": ("raise SystemExit(trial(NAME) or 3)", 3, "failed", "SystemExit: 3"),
    "builtin exit": ("trial(NAME); exit(4)", 4, "failed", "SystemExit: 4"),
    "exit passed on": ("trial(NAME); sys.exit(SystemExit(0))", 0, "finished", None),
    "caught exit": (
        "trial(NAME)\ntry: sys.exit(1)\nexcept SystemExit as e: assert e.code == 1",
        *(0, "finished", None),
    ),
    "exit after an error": (
        "try: trial(NAME, OSError('full'))\nexcept OSError: sys.exit(1)",
        *(1, "failed", "SystemExit: 1, after OSError: full"),
    ),
    "caught error": (
        "try: trial(NAME, OSError)\nexcept OSError: pass\nsys.exit(0)",
        *(0, "interrupted", None),
    ),
    "kept": ("atexit.register(trial(NAME).close); {}[1]", 1, "failed", "KeyError: 1"),
    "exit after close": ("trial(NAME).close(); sys.exit(1)", 1, "failed", "SystemExit: 1"),
    "error after close": ("trial(NAME).close(); {}[1]", 1, "finished", None),
    "data runs out": (
        "monitor = trial(NAME)\ntry: next(iter(()))\nfinally: monitor.close()",
        *(1, "failed", "StopIteration: "),
    ),
    "Ctrl-C as an exit": (
        "try: trial(NAME, KeyboardInterrupt)\nexcept KeyboardInterrupt: sys.exit(1)",
        *(1, "interrupted", None),
    ),
    "earlier fold": ("first = trial(NAME); trial('later fold', KeyError)", 1, "finished", None),
    "joblib": (JOBLIB, 0, "finished", None),
    "forked": (PROCESS.format("fork", None), 0, "finished", None),
    "forked, failing": (PROCESS.format("fork", "KeyError(1)"), 1, "failed", "KeyError: 1"),
    "forked, exit 0": (PROCESS.format("fork", "SystemExit(0)"), 0, "finished", None),
    "spawned, failing": (PROCESS.format("spawn", "KeyError(1)"), 1, "failed", "KeyError: 1"),
    "pool": (POOL.format(None), 0, "finished", None),
    "pool, failing": (POOL.format("KeyError(1)"), 1, "failed", "KeyError: 1"),
    "executor": (EXECUTOR.format(None), 0, "finished", None),
    "executor, failing": (EXECUTOR.format("KeyError(1)"), 1, "failed", "KeyError: 1"),
    "torch, failing": (
        SPAWN.format("KeyError(1)"),
        1,
        "failed",
        "SystemExit: 1, after KeyError: 1",
    ),
    "torch, Ctrl-C": (SPAWN.format("KeyboardInterrupt()"), 0, "interrupted", None),
}


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    folder = tmp_path_factory.mktemp("endings")
    programs = json.dumps({name: case[0] for name, case in PROGRAMS.items()})
    done = subprocess.run(
        [sys.executable, ROOT / "tests" / "monitor" / "endings.py", programs],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "Exception ignored" not in done.stderr
    return folder, dict(map(json.loads, done.stdout.splitlines()))


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_monitor_that_is_never_closed(ended, name):
    folder, codes = ended
    run, training = open_run(folder / f"{name}.h5"), Training()
    training.session(20)
    assert (codes[name], run.status, run.info["error"]) == PROGRAMS[name][1:]
    assert run.series("loss/total").tolist() == training.losses


def epoch(training, monitor, error=None):
    training.train(monitor, 3)
    if error is not None:
        raise error("mine")


@pytest.mark.parametrize(
    ("error", "status"),
    [(None, "finished"), (OSError, "failed"), (KeyboardInterrupt, "interrupted")],
)
def test_closing_in_a_finally_block(error, status):
    training = Training()
    monitor = training.watch()
    with contextlib.suppress(OSError, KeyboardInterrupt):
        try:
            epoch(training, monitor, error)
        finally:
            monitor.close()
    assert monitor.run.status == status
    assert monitor.run.info["error"] == ("OSError: mine" if error is OSError else None)


@pytest.mark.skipif(sys.gettrace() is not None, reason="a tracer has the frames")
@pytest.mark.parametrize("retried", [False, True])
def test_an_exception_that_is_caught_outside_the_loops_function(retried):
    training = Training()
    monitor = training.watch()
    with contextlib.suppress(OSError):
        for error in (None, None, OSError):
            epoch(training, monitor, error)
    if retried:
        epoch(training, monitor)
    monitor.close()
    assert monitor.run.status == ("finished" if retried else "interrupted")


@pytest.mark.skipif(sys.gettrace() is not None, reason="a tracer has the frames")
def test_a_sweep_that_goes_on_after_a_trial_has_failed():
    def trial(name, error):
        training = Training()
        epoch(training, training.watch(name), error)

    for name, error in {"a": None, "b": MemoryError, "c": None}.items():
        with contextlib.suppress(MemoryError):
            trial(name, error)
    try:
        trial("d", MemoryError)
    except MemoryError:
        Training(seed=1).session(1, "d")
    statuses = [open_run(name).status for name in ("a", "b", "c", "d.1", "d")]
    assert statuses == ["finished", "interrupted", "finished", "failed", "finished"]
    assert open_run("d.1").info["error"] == "MemoryError: mine"


@pytest.mark.parametrize("wrap", [iter, enumerate, tqdm], ids=["plain", "enumerate", "tqdm"])
@pytest.mark.parametrize("loop", ["epochs", "batches"])
@pytest.mark.parametrize("ending", ["break", "return", "zip", "exception"])
def test_an_exception_that_leaves_our_loops_is_seen_wherever_it_is_caught(wrap, loop, ending):
    def fit():
        items = monitor.epochs(5) if loop == "epochs" else monitor.batches(range(5))
        try:
            for _ in zip(range(2), wrap(items), strict=False) if ending == "zip" else wrap(items):
                monitor.step(1.0)
                if ending == "break":
                    break
                if ending == "return":
                    return
                if ending == "exception":
                    int("not a number")
        except ValueError:
            pass

    monitor = Training().watch()
    fit()
    monitor.close()
    assert monitor.run.status == ("interrupted" if ending == "exception" else "finished")


@pytest.mark.skipif(sys.gettrace() is not None, reason="a tracer has the frames")
def test_an_exception_that_a_thread_pool_hands_on():
    def trial():
        training = Training()
        monitors.append(training.watch())
        epoch(training, monitors[0], OSError)

    monitors = []
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        future = pool.submit(trial)
        assert isinstance(future.exception(), OSError)
        monitors[0].close()
    assert monitors[0].run.info["error"] == "OSError: mine"


@pytest.mark.parametrize("watched", ["before", "inside"])
def test_training_inside_an_except_block_finishes(watched):
    training = Training()
    monitor = training.watch() if watched == "before" else None
    try:
        epoch(training, monitor, MemoryError) if monitor else open("no checkpoint").close()
    except (MemoryError, FileNotFoundError):
        monitor = monitor or training.watch()
        epoch(training, monitor)
        monitor.close()
    assert monitor.run.status == "finished"


def test_data_that_runs_out_is_no_failure():
    training = Training()
    monitor = training.watch()
    try:
        epoch(training, monitor, StopIteration)
    except StopIteration:
        monitor.close()
    assert monitor.run.status == "finished"


def test_the_loops_variables_are_freed_when_it_returns():
    def loop():
        training, large = Training(), torch.zeros(1)
        monitor = training.watch()
        training.train(monitor, 3)
        return monitor, weakref.ref(large)

    monitor, large = loop()
    assert large() is None
    monitor.close()
