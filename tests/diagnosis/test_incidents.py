"""Incidents and their findings, from records whose truth is known."""

import json
import pickle

import numpy as np
import pytest

from nbmonitor import Incident
from nbmonitor.diagnosis import Diagnosis
from nbmonitor.records import FROZEN, Clock, Entry, LayerNorms, Points, Scalars, TensorStats
from nbmonitor.schema import (
    CLIPPED,
    LOSS_SCALE,
    SKIPPED_STEPS,
    STATISTICS,
    UNCLIPPED_NORM,
    loss_series,
    to_entry,
)

NAN = np.nan


class Run:
    """A healthy run to spoil. Arrays are indexed by step. `layers` is in the order of execution."""

    def __init__(self, steps=200, layers="abcd"):
        random = np.random.default_rng(0)
        self.names = tuple(f"{layer}.weight" for layer in sorted(layers))
        self.series = {
            "loss/total": random.normal(1, 0.05, steps + 1) * 0.995 ** np.arange(steps + 1) + 0.3
        }
        self.loss = self.series["loss/total"]
        self.norms = random.lognormal(0, 0.2, (steps + 1, len(layers))).astype(np.float32)
        self.updates = np.arange(steps + 1) > 0
        self.model = {
            "modules": [{"name": "(model)", "order": len(layers)}]
            + [
                {"name": name, "order": layers.index(name), "parameter_count": 9 + ord(name)}
                for name in sorted(layers)
            ],
            "parameters": [
                {"name": n, "module": n[0], "trainable": True, "count": 9 + ord(n[0])}
                for n in self.names
            ],
        }
        self.extra = []

    def report(self, step, kind="non_finite", late=0, **trouble):
        self.extra.append(
            (step + late, Entry(step, "evidence", {"trouble": {"kind": kind, **trouble}}))
        )

    def sample(self, step, **kinds):
        for kind, counts in kinds.items():
            values = np.ones((len(self.names), len(STATISTICS[kind])))
            values[:, STATISTICS[kind].index("non_finite")] = counts
            self.extra.append((step, TensorStats(step, kind, self.names, values, values[:, :0])))

    def scaled(self, skipped):
        skips = np.isin(np.arange(len(self.loss)), skipped)
        self.series |= {SKIPPED_STEPS: skips * 1.0, LOSS_SCALE: 2.0 ** (17 - np.cumsum(skips))}
        self.updates &= ~skips

    def records(self, cut):
        last = len(self.loss) - 1
        yield Entry(0, "model", self.model)
        for start in range(1, last + 1, cut):
            steps = np.arange(start, min(start + cut, last + 1))
            series = {name: Points(steps, values[steps]) for name, values in self.series.items()}
            updated = steps[self.updates[steps]]
            norms = self.norms[updated]
            series[UNCLIPPED_NORM] = Points(updated, np.linalg.norm(np.maximum(norms, 0), axis=1))
            yield from (Clock(steps, steps * 1.0, steps * 0), Scalars(series))
            yield LayerNorms(updated, self.names, norms)
            yield from (Entry(s, "batch", {"metadata": [f"b{s}"]}) for s in steps.tolist())
            yield from (record for step, record in self.extra if start <= step <= steps[-1])
            yield Entry(int(steps[-1]), "progress", {})
        yield from (record for step, record in self.extra if step > last)
        yield Entry(last, "status", {"status": "finished"})

    def diagnose(self, cuts=(1, 7, 1000)):
        """The incidents, and the findings of NaN and spikes, which no cut may change."""
        results = []
        for cut in cuts:
            found, self.entries = [], []
            diagnosis = Diagnosis(found.append, emit=self.entries.append)
            for record in self.records(cut):
                diagnosis.add(record)
            results.append((self.entries, found))
        assert all(result == results[0] for result in results)
        json.dumps([entry.data for entry in self.entries], allow_nan=False)
        incidents = [Incident.from_entry(e) for e in self.entries if e.topic == "incident"]
        return incidents, [f for f in found if f.rule in ("non_finite", "loss_spike")]

    def ruin(self, step):
        self.loss[step:] = self.norms[step:] = NAN


def brief(items):
    return [
        (each.step, getattr(each, "severity", None) or each.kind, each.subject) for each in items
    ]


def test_a_healthy_run_has_none():
    assert Run(2000).diagnose(cuts=[100]) == ([], [])


@pytest.mark.parametrize("late", [0, 2])
@pytest.mark.parametrize(
    ("origin", "subject", "words"),
    [
        (
            {"where": "input", "name": "a", "argument": "mask", "example": 5, "examples": 3},
            "input",
            "argument mask of module a, at example 5 and 2 more",
        ),
        (
            {"where": "forward", "name": "b", "operator": "log"},
            "b",
            "forward pass of module b, in log",
        ),
        ({"where": "backward", "name": "c"}, "c", "backward pass of module c"),
        ({"where": "loss", "in_backward": True}, "loss", "backward pass of the loss"),
        ({"where": "buffer", "name": "b.mean"}, "b.mean", "buffer b.mean"),
        ({"where": "unknown", "name": "b", "reason": "it is sharded"}, None, "it is sharded"),
    ],
)
def test_a_ruined_run_has_one_incident_with_its_origin(origin, subject, words, late):
    run = Run()
    run.ruin(137)
    run.report(137, late=late, origin=origin, micro_batch=2, micro_batches=4, metadata={"id": 7})
    [incident], [finding] = run.diagnose()
    assert brief([incident, finding]) == [(137, "non_finite", subject), (137, "error", subject)]
    assert (incident.micro_batch, incident.metadata) == (2, {"id": 7})
    assert incident.evidence.items() >= origin.items()
    assert words in finding.message


def test_without_evidence_the_layer_norms_tell_the_step_and_blame_nothing():
    run = Run(layers="dacb")
    run.norms[137, [3, 0]] = NAN
    run.ruin(138)
    [incident], [finding] = run.diagnose()
    assert brief([finding]) == [(137, "error", None)]
    assert "2 of 4 layers. Going backward, the first is layer a." in finding.message
    assert (incident.metadata, incident.evidence["non_finite_layers"]) == ("b137", ["a", "d"])


def test_a_step_that_never_ends_is_told_at_the_status():
    run = Run(136)
    run.report(137, origin={"where": "forward", "name": "b"})
    incidents, findings = run.diagnose()
    assert brief(incidents + findings) == [(137, "non_finite", "b"), (137, "error", "b")]


def test_the_rank_that_knows_the_origin_wins():
    run = Run()
    run.ruin(137)
    run.report(137, rank=0, origin={"where": "unknown"}, metadata="mine")
    run.report(137, rank=1, origin={"where": "input", "argument": "0"})
    [incident], _ = run.diagnose()
    assert (incident.subject, incident.rank, incident.metadata) == ("input", 1, None)


@pytest.mark.parametrize("seen_by", ["monitor", "sample", "both"])
def test_a_parameter_that_an_update_ruined_is_told_at_that_update(seen_by):
    run = Run()
    run.ruin(138)
    if seen_by != "sample":
        origin = {"where": "parameter", "name": "c.weight", "update_step": 137}
        run.report(138, origin=origin, metadata="b138")
    if seen_by != "monitor":
        run.sample(137, parameters=0, gradients=0, updates=[0, 0, 1, 0])
    run.sample(150, parameters=1, gradients=1, updates=1)
    [incident], findings = run.diagnose()
    assert brief(findings) == [(137, "error", "c.weight")]
    assert (incident.step, incident.metadata) == (137, "b137")


@pytest.mark.parametrize("goes_on", [False, True])
def test_ruined_weights_that_a_pass_meets_first_are_blamed_on_the_update(goes_on):
    run = Run(200 if goes_on else 140)
    run.ruin(141)
    run.sample(140, parameters=[0, 0, 1, 0])
    run.extra += [
        (140, Entry(0, "series", to_entry([loss_series("test")]))),
        (140, Scalars({"test/loss": Points(np.array([140]), np.array([NAN]))})),
    ]
    run.report(141, origin={"where": "parameter", "name": "c.weight", "update_step": 140})
    incidents, findings = run.diagnose()
    assert brief(incidents + findings) == [
        (140, each, "c.weight") for each in ("non_finite", "error")
    ]


@pytest.mark.parametrize("subject", ["c.weight", None])
def test_a_parameter_that_the_loss_never_meets_is_the_origin_if_gradients_were_finite(subject):
    run = Run()
    run.updates &= subject is not None
    for step in (50, 100):
        run.sample(step, parameters=[0, 0, 1, 0], gradients=0, updates=[0, 0, 1, 0])
    incidents, [finding] = run.diagnose()
    assert brief([*incidents, finding]) == [(50, "non_finite", subject), (50, "error", subject)]
    assert "c.weight" in finding.message


def test_a_loop_that_guards_itself_gets_a_note_until_a_nan_gets_through():
    run = Run(3000)
    run.norms[50:2900:3] = NAN
    run.report(50, origin={"where": "backward", "name": "c"}, loss_is_finite=True, applied=False)
    run.ruin(2950)
    incidents, findings = run.diagnose(cuts=(13, 1000))
    assert brief(findings) == [(50, "note", "c"), (2950, "error", None)]
    assert [each.step for each in incidents[:3]] == [50, 53, 56]
    assert len(incidents) < 50
    assert incidents[-1].step == 2950


def test_a_nan_in_one_step_of_an_accumulation_is_one_incident():
    run = Run()
    run.updates &= np.arange(201) % 4 == 0
    run.report(137, origin={"where": "backward", "name": "c"}, loss_is_finite=True, applied=False)
    run.norms[140:] = run.loss[141:] = NAN
    incidents, findings = run.diagnose()
    assert brief(incidents + findings) == [(137, "non_finite", "c"), (137, "error", "c")]


@pytest.mark.parametrize("has_norms", [True, False])
def test_what_a_scaler_skips_is_no_incident(has_norms):
    run = Run()
    run.updates &= (np.arange(201) % 4 == 0) & has_norms
    run.scaled(skipped=[4, 8, 100, 140])
    run.loss[[2, 8, 137]], run.loss[100] = np.inf, 1e4
    run.report(137, origin={"where": "forward", "name": "b"}, loss_is_finite=False)
    run.report(140, origin={"where": "backward", "name": "b"}, skipped=True)
    assert run.diagnose() == ([], [])


def test_a_scale_that_collapses_has_the_origin_of_its_own_skips():
    run = Run()
    run.scaled(skipped=[1, 2, *range(137, 201)])
    run.report(1, origin={"where": "backward", "name": "d"}, skipped=True)
    run.report(137, origin={"where": "forward", "name": "b"}, skipped=True)
    incidents, findings = run.diagnose()
    assert (incidents, brief(findings)) == ([], [(137, "error", "b")])


def test_a_step_with_both_spikes_lists_both_and_the_finding_agrees():
    run = Run()
    run.loss[137] = 9
    run.norms[137] *= 40
    run.series[CLIPPED] = np.ones(201)
    run.report(137, "loss_spike", late=2, micro_batch=1, micro_batches=2, metadata="second")
    (loss, gradient), findings = run.diagnose()
    assert brief([loss, gradient]) == [
        (137, "loss_spike", "loss/total"),
        (137, "gradient_spike", "d"),
    ]
    assert brief(findings) == [(137, "note", "loss/total")]
    assert (loss.micro_batch, loss.metadata, gradient.metadata) == (1, "second", "b137")
    assert loss.evidence["value"] == 9
    assert loss.evidence["usual"] == pytest.approx(np.median(run.loss[117:137]), rel=0.05)
    usual = np.median(run.norms[87:137], axis=0)
    factors = dict(zip("abcd", run.norms[137] / usual, strict=True))
    assert gradient.evidence["layers"] == pytest.approx(factors, rel=0.05)
    assert (gradient.evidence["kind"], gradient.evidence["tensor"]) == ("gradients", "d.weight")
    assert "clipped" in gradient.message


@pytest.mark.parametrize(
    ("layers", "factors", "change", "subject"),
    [
        ("abcd", [900, 1000, 1, 1], None, "b"),
        ("badc", [900, 1000, 1, 1], None, "a"),
        ("abcd", [900, 100, 4, 3], None, "b"),
        ("abcd", [300, 1, 1000, 1], None, "c"),
        ("bcda", [500, 1000, 1000, 1], "b shares a's", "c"),
        ("abcd", [900, 1000, 1, 1], "no order", "b"),
        ("abcd", [900, 1, 1000, 1], "no order", None),
    ],
    ids=["chain", "reordered", "followers", "branch", "tied", "compiled", "cannot be told"],
)
def test_where_a_jump_begins(layers, factors, change, subject):
    run = Run(layers=layers)
    run.norms[137] *= factors
    if change == "no order":
        run.model["modules"] = []
    elif change:
        run.model["modules"][2]["parameter_count"] += run.model["parameters"][0]["count"]
    assert brief(run.diagnose()[0]) == [(137, "gradient_spike", subject)]


def test_a_layer_that_is_never_called_has_the_place_of_its_parent():
    run = Run()
    run.names = ("a.weight", "b.in_weight", "b.out.weight", "d.weight")
    run.model["parameters"] = []
    run.norms[137] *= [1000, 2000, 900, 1]
    assert brief(run.diagnose()[0]) == [(137, "gradient_spike", "b.out")]


@pytest.mark.parametrize(("factors", "subject"), [([999, 999, 1], None), ([999, 1, 1], "a")])
def test_a_jump_may_have_begun_in_a_layer_that_is_not_recorded(factors, subject):
    run = Run()
    run.names, run.norms = ("a.weight", "b.weight", "d.weight"), run.norms[:, :3]
    run.norms[137] *= factors
    assert brief(run.diagnose()[0]) == [(137, "gradient_spike", subject)]


def test_unfreezing_is_no_spike():
    run = Run()
    run.norms[:, :2] *= 100
    run.norms[:137, :2] = FROZEN
    assert run.diagnose() == ([], [])


def test_a_rise_that_lasts_is_one_incident_and_becomes_the_usual_level():
    run = Run(600)
    run.norms[137:] *= 50
    run.norms[500] *= 50
    assert [incident.step for incident in run.diagnose(cuts=[50])[0]] == [137, 500]


def test_a_run_that_keeps_spiking_is_thinned_out_but_for_a_much_larger_one():
    run = Run(20_000)
    run.norms[100::10] *= 100
    run.norms[19_990] *= 100
    incidents, _ = run.diagnose(cuts=(100, 333))
    assert 20 < len(incidents) < 60
    assert incidents[-1].step == 19_990
    left_out = 1991 - len(incidents)
    assert sum(each.evidence.get("left_out", 0) for each in incidents) == left_out - 1
    assert f"{left_out:,} incidents" in run.entries[-1].data["reason"]


@pytest.mark.parametrize("cut", [1, 100])
def test_memory_does_not_grow_with_the_run(cut):
    diagnosis, run = Diagnosis(print), Run(2000, layers="abcdefghijklmnopqrstuvwxyz")
    for record in list(run.records(cut))[:-1]:
        diagnosis.add(record)
    assert len(pickle.dumps(diagnosis)) < run.norms.nbytes / 2
