"""A rule says all about itself, so that one entry in the list is enough to add it."""

import numpy as np

from nbmonitor.diagnosis import registry
from nbmonitor.diagnosis.rule import NO_PROGRESS, RUINED_RUN, Rule
from nbmonitor.records import Entry, Finding
from tests.diagnosis.helpers import diagnose, kinds, series_records


class Collapse(Rule):
    names = ("collapse",)
    explains = NO_PROGRESS
    series = ("entropy",)

    def on_check(self):
        points = self.state.series.get("entropy")
        if points is None or points.values.min() > 0:
            return None
        step = int(points.steps[points.values.argmin()])
        return Finding("collapse", "warning", step, "entropy", "It is 0.", "Raise it.")


def test_a_new_rule_gets_its_series_speaks_once_and_silences_its_symptoms(monkeypatch):
    series = {"loss/total": np.full(1000, 2.3), "entropy": np.arange(1, 1001) < 77}
    assert kinds(diagnose(series_records(series))) == [("plateau", "note")]
    classes = (*registry.RULE_CLASSES, Collapse)
    for module in ("registry", "listener"):
        monkeypatch.setattr(f"nbmonitor.diagnosis.{module}.RULE_CLASSES", classes)
    assert [(f.rule, f.step) for f in diagnose(series_records(series))] == [("collapse", 77)]


def test_only_real_rules_are_explained():
    explained = RUINED_RUN.union(*(rule.explains for rule in registry.RULE_CLASSES))
    assert explained <= set(registry.RULES)


def test_a_continued_run_is_told_of_the_other_wrong_mode_only():
    def records(*faults):
        found = {"since": 1, "pass": "validation", "layers": ["dropout"], "count": 1}
        yield from (Entry(1, "evidence", {fault: found}) for fault in faults)
        yield Entry(2, "status", {"status": "finished"})

    faults = ("training_in_eval_mode", "pass_in_train_mode")
    training, evaluation = diagnose(records(*faults))
    assert diagnose(records(*faults), [training]) == [evaluation]
    assert diagnose(records(*faults), [evaluation]) == [training]


def test_nan_in_a_buffer_hides_nothing():
    buffer = Finding("non_finite", "warning", 0, "running_mean", "NaN.", "Reset it.")
    losses = np.concatenate([np.full(900, 2.3), [np.nan]])
    found = diagnose([buffer, *series_records({"loss/total": losses})])
    assert kinds(found) == [("plateau", "note"), ("non_finite", "error")]
