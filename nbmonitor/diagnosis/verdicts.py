"""The rules, and which of their findings are news: one cause gives one finding."""

from collections.abc import Callable, Sequence

from nbmonitor.diagnosis import loop_rules, loss_rules
from nbmonitor.diagnosis.facts import Facts, Rule
from nbmonitor.diagnosis.gradient_rules import Gradients
from nbmonitor.diagnosis.movement import NotUpdating
from nbmonitor.diagnosis.rate_rules import LearningRate
from nbmonitor.diagnosis.unit_rules import DeadUnits, SaturatedUnits
from nbmonitor.records import Finding

RULES = (
    *("non_finite", "diverging", "loss_spike", "exploding_gradients", "vanishing_gradients"),
    *("dead_units", "saturated_units", "learning_rate_high", "learning_rate_low", "not_updating"),
    *("gradients_not_zeroed", "double_softmax", "wrong_mode"),
    *("overfitting", "plateau", "data_loading_bound"),
    # From the set-up check.
    *("hidden_layer", "foreign_parameter", "duplicate_parameter", "gradient_shape"),
)

# Causes come before their symptoms.
_RULE_CLASSES: tuple[type[Rule], ...] = (
    loop_rules.GradientsNotZeroed,
    loop_rules.DoubleSoftmax,
    loop_rules.TrainingInEvalMode,
    loop_rules.PassInTrainMode,
    loss_rules.Diverging,
    LearningRate,
    DeadUnits,
    SaturatedUnits,
    Gradients,
    NotUpdating,
    loss_rules.LossSpike,
    loss_rules.Overfitting,
    loss_rules.Plateau,
    loop_rules.DataLoadingBound,
)

_NO_PROGRESS = frozenset({"vanishing_gradients", "learning_rate_low", "plateau"})
_WRECKAGE = _NO_PROGRESS | {
    *("diverging", "exploding_gradients", "learning_rate_high", "loss_spike", "overfitting"),
    *("dead_units", "saturated_units", "not_updating"),
}
# What a warning or an error accounts for.
_EXPLAINS: dict[str, frozenset[str]] = {
    "non_finite": _WRECKAGE,
    "diverging": _WRECKAGE,
    "exploding_gradients": _WRECKAGE,
    "learning_rate_high": _WRECKAGE,
    "gradients_not_zeroed": _WRECKAGE,
    "dead_units": _NO_PROGRESS | {"not_updating"},
    "saturated_units": _NO_PROGRESS | {"not_updating"},
    "vanishing_gradients": _NO_PROGRESS | {"not_updating"},
    "not_updating": _NO_PROGRESS,
    "double_softmax": _NO_PROGRESS,
    "learning_rate_low": _NO_PROGRESS,
}


def make_rules(facts: Facts) -> list[Rule]:
    """One of each, except for `NonFinite`, which the listener drives itself."""
    return [rule(facts) for rule in _RULE_CLASSES]


class Verdicts:
    """A rule speaks once, or twice if a note becomes a warning."""

    def __init__(self, report: Callable[[Finding], None], earlier: Sequence[Finding]) -> None:
        self._report = report
        self._noted: set[str] = set()
        self._closed: set[str] = set()
        # Their causes may have been fixed since, so they account for nothing new.
        for finding in earlier:
            self._mark(finding)

    def remember(self, finding: Finding) -> None:
        """Take account of a finding of this session, whoever made it."""
        self._mark(finding)
        if finding.severity != "note" and _cause(finding) == finding.rule:
            self._closed |= _EXPLAINS.get(finding.rule, frozenset())
        elif finding.rule == "learning_rate_low":
            self._noted.add("plateau")

    def consider(self, finding: Finding | None) -> None:
        """Report the finding, if it is news."""
        if finding is None or (key := _cause(finding)) in self._closed:
            return
        if finding.severity != "note" or key not in self._noted:
            self.remember(finding)
            self._report(finding)

    def _mark(self, finding: Finding) -> None:
        self._noted.add(_cause(finding))
        if finding.severity != "note":
            self._closed.add(_cause(finding))


def _cause(finding: Finding) -> str:
    """The two wrong modes have different fixes, and NaN in a buffer is not yet a ruined run."""
    is_buffer = (finding.rule, finding.severity) == ("non_finite", "warning")
    return finding.advice if is_buffer or finding.rule == "wrong_mode" else finding.rule
