"""A NaN that begins on another rank, and the layer norms of shards."""

import json

import numpy as np
import pytest

from nbmonitor import open_run
from tests.distributed import incidents_job
from tests.distributed.test_torchrun import torchrun
from tests.monitor.planted import STEP, SUBJECTS, assert_origin


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("incidents")
    torchrun(incidents_job.__file__, folder)
    return folder


@pytest.fixture(scope="module")
def results(folder):
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("fault", SUBJECTS)
def test_the_origin_is_that_on_the_rank_where_it_began(folder, results, fault):
    incident = assert_origin(open_run(folder / f"{fault}.h5"), fault)
    if fault != "update":
        assert (incident.rank, incident.metadata) == (1, {"rank": 1})
    assert [rank[fault]["warnings"] for rank in results] == [[], []]


def test_no_rank_is_disturbed(results):
    for rank in results:
        np.testing.assert_array_equal(rank["backward"]["value"], rank["unwatched"]["value"])


@pytest.mark.parametrize("case", ["input", "shards"])
def test_the_norms_are_those_of_the_whole_averaged_gradients(folder, results, case):
    run, expected = open_run(folder / f"{case}.h5"), np.array(results[0][case]["value"])
    np.testing.assert_allclose(run.layers("gradient_norm"), expected, rtol=1e-6)
    totals = np.linalg.norm(expected, axis=1)
    np.testing.assert_allclose(run.series("gradient_norm/before_clipping"), totals, rtol=1e-5)
    assert run.series("gradient_norm/clipped").tolist() == (totals[: STEP - 1] > 1).tolist()


def test_shards_are_not_run_again(folder):
    [finding] = [f for f in open_run(folder / "shards.h5").findings if f.rule == "non_finite"]
    assert (finding.step, finding.subject) == (STEP, None)
    assert "sharded" in finding.message
