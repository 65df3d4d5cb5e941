"""Real kills, exits and full disks, through `watch`."""

import json
import os
import subprocess

import psutil
import pytest

import nbmonitor
from nbmonitor import open_run
from nbmonitor.store import writer
from tests.store.helpers import python_command, python_process, run_python, wait_until
from tests.store.training import Training

# The workers sleep inside the data set, where they cannot notice that their parent has died.
TRAINING_WITH_WORKERS = """
    import json, time, torch
    from tests.store.training import Training

    class Stalling(torch.utils.data.Dataset):
        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            time.sleep(120 if index >= 30 else 0)
            return index

    training = Training()
    monitor = training.watch()
    loader = torch.utils.data.DataLoader(Stalling(), num_workers=2, multiprocessing_context="fork")
    for index in monitor.batches(loader):
        training.train(monitor, 1)
        print(training.losses[-1], flush=True)
        while index == 29 and sys.argv[1] == "busy":
            training.train(monitor, 1)
            print(training.losses[-1], flush=True)
            time.sleep(0.002)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs forked workers")
@pytest.mark.parametrize("loop", ["stalled", "busy"])
def test_a_killed_run_has_its_steps_and_continues_while_its_workers_live(loop):
    assert writer.FLUSH_SECONDS <= 1, "with the commit itself, at most 2 s may be lost"
    with python_process(TRAINING_WITH_WORKERS, loop) as child:
        seen = [float(child.stdout.readline()) for _ in range(30 if loop == "stalled" else 100)]
        workers = psutil.Process(child.pid).children()
        try:
            run = open_run("run.h5")
            wait_until(lambda: run.info["last_step"] >= len(seen))
            assert run.status == "running"
            with pytest.raises(nbmonitor.RunLockedError):
                Training().watch()
            child.kill()
            child.wait()
            assert run.status == "killed"
            kept = run.series("loss/total").tolist()
            assert kept[: len(seen)] == seen

            second = Training(seed=1)
            second.session(2, mode="append")
            assert run.series("loss/total").tolist() == kept + second.losses
            assert run.status == "finished"
            assert [worker.status() != psutil.STATUS_ZOMBIE for worker in workers] == [True] * 2
        finally:
            for worker in workers:
                worker.kill()


@pytest.mark.parametrize(
    ("ending", "status"), [("pass", "finished"), ("raise KeyError('mine')", "failed")]
)
def test_a_monitor_that_is_never_closed_ends_cleanly_at_exit(ending, status):
    script = f"""
        from tests.store.training import Training
        def main():
            training = Training()
            training.train(training.watch(), 7)
        main()
        {ending}
    """
    done = subprocess.run(python_command(script), capture_output=True, text=True)
    assert done.returncode == (status == "failed")
    assert done.stderr.splitlines()[-1:] == (["KeyError: 'mine'"] if status == "failed" else [])
    run = open_run("run.h5")
    assert (run.status, len(run.series("loss/total"))) == (status, 7)


@pytest.mark.skipif(os.name == "nt", reason="needs a limit on file sizes")
def test_training_goes_on_through_a_full_disk_with_one_warning():
    done = run_python("""
        import json, os, resource, warnings
        import nbmonitor
        from tests.store.training import Training

        class Heard(nbmonitor.Listener):
            step = 0
            def on_record(self, event):
                if isinstance(event.record, nbmonitor.Clock):
                    self.step = event.record.steps[-1]

        training, heard = Training(), Heard()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            monitor = training.watch(listeners=[heard], every=nbmonitor.Every(tensors=5))
            training.train(monitor, 10)
            monitor.flush()
            usual = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("run.h5") + 100, usual[1]))
            for _ in range(3):
                training.train(monitor, 10)
                assert monitor.run.series("loss/total").tolist() == training.losses[:10]
            assert heard.step == 40
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
            training.train(monitor, 10)
            monitor.close()
        print(json.dumps([training.losses, [str(warning.message) for warning in caught]]))
    """)
    losses, (warning,) = json.loads(done.stdout)
    assert "Cannot write to" in warning
    run = open_run("run.h5")
    assert (run.series("loss/total").tolist(), run.status, run.gaps) == (losses, "finished", [])
    assert list(run.stats("updates", "0.weight").index) == [1, *range(5, 51, 5)]
