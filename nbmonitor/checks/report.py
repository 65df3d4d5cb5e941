"""The result of a gradient check."""

from __future__ import annotations

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from nbmonitor import signals
from nbmonitor.checks.tables import Block, Table, as_html, as_text
from nbmonitor.checks.verdict import Outcome, relative_error
from nbmonitor.errors import unknown_name
from nbmonitor.records import Finding
from nbmonitor.text import counted, name_list

if TYPE_CHECKING:
    import pandas as pd

Method = Literal["elements", "directions"]

_WORST_LISTED = 10
_TENSORS_SHOWN = 30
_COLUMNS = ("name", "index", "analytic", "numerical", "abs_error", "rel_error", "outcome", "reason")


@dataclass(frozen=True)
class ElementComparison:
    """Both derivatives for one element, or along a random direction if `index` is None."""

    name: str
    index: tuple[int, ...] | None
    analytic: float
    numerical: float
    outcome: Outcome
    reason: str

    @property
    def abs_error(self) -> float:
        """|a - n|."""
        return abs(self.analytic - self.numerical)

    @property
    def rel_error(self) -> float:
        """|a - n| / (|a| + |n|): 0 when both are 0, and NaN when either is not finite."""
        return relative_error(self.analytic, self.numerical)

    def __str__(self) -> str:
        return (
            f"{_place(self)}: analytic {self.analytic:.9g}, numerical {self.numerical:.9g}, "
            f"relative error {self.rel_error:.1e}, {self.outcome}"
            + (f" ({self.reason})" if self.reason else "")
        )


class _Tally(NamedTuple):
    name: str
    checked: int
    passed: int
    failed: int
    inconclusive: int
    largest_error: float


@dataclass(frozen=True, repr=False, eq=False)
class GradientReport:
    """What `check_gradients` found. It is true if something was verified and nothing failed."""

    method: Method
    comparisons: tuple[ElementComparison, ...]
    findings: list[Finding]
    skipped: list[str]
    """Tensors left out by `skip` or `masks`, or because they are sparse or empty."""
    max_rel_error: float
    reached: frozenset[str]
    """The tensors that got a gradient. For the others, agreeing on 0 verifies nothing."""

    @property
    def passed(self) -> bool:
        """Whether something was verified and nothing failed."""
        verified = (each.name for each in self.comparisons if each.outcome == "passed")
        return self.n_failed == 0 and not self.reached.isdisjoint(verified)

    @property
    def failed(self) -> list[str]:
        """The names of the tensors with a failure."""
        return [tally.name for tally in self._tallies() if tally.failed]

    @property
    def unverified(self) -> list[str]:
        """The names of the tensors for which every comparison was inconclusive."""
        return [tally.name for tally in self._tallies() if tally.inconclusive == tally.checked]

    @property
    def n_checked(self) -> int:
        """How many elements or directions were compared."""
        return len(self.comparisons)

    @property
    def n_passed(self) -> int:
        """How many comparisons agreed."""
        return self._count("passed")

    @property
    def n_failed(self) -> int:
        """How many comparisons showed a wrong gradient."""
        return self._count("failed")

    @property
    def n_inconclusive(self) -> int:
        """How many comparisons could not tell, as at the kink of a ReLU."""
        return self._count("inconclusive")

    @property
    def largest_error(self) -> float:
        """The largest relative error that counts; infinite for a gradient that is not finite."""
        return max(map(self._error, self.comparisons), default=0.0)

    @property
    def worst(self) -> list[ElementComparison]:
        """Up to ten comparisons: the failures if any, elements first, from the largest error."""
        failures = [each for each in self.comparisons if each.outcome == "failed"]
        return heapq.nlargest(
            _WORST_LISTED,
            failures or [each for each in self.comparisons if each.outcome == "passed"],
            key=lambda each: (each.index is not None, self._error(each), each.abs_error),
        )

    def to_pandas(self, by: Literal["comparison", "tensor"] = "comparison") -> pd.DataFrame:
        """A row for each comparison, or the counts and largest error of each tensor."""
        with signals.deferred():
            import pandas as pd

        if by == "tensor":
            return pd.DataFrame(self._tallies(), columns=_Tally._fields).set_index("name")
        if by != "comparison":
            raise ValueError(unknown_name("value of by", by, ["comparison", "tensor"]))
        rows = [[getattr(each, column) for column in _COLUMNS] for each in self.comparisons]
        return pd.DataFrame(rows, columns=_COLUMNS)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return as_text(self._blocks())

    def _repr_html_(self) -> str:
        return as_html(self._blocks())

    def _count(self, outcome: Outcome) -> int:
        return sum(each.outcome == outcome for each in self.comparisons)

    def _error(self, comparison: ElementComparison) -> float:
        """0 under the absolute floor, where a true gradient of zero has a relative error of 1."""
        error = comparison.rel_error
        if comparison.outcome == "failed":
            return math.inf if math.isnan(error) else error
        return error if comparison.outcome == "passed" and error <= self.max_rel_error else 0.0

    def _tallies(self) -> list[_Tally]:
        by_name = defaultdict(list)
        for each in self.comparisons:
            by_name[each.name].append(each)
        tallies = []
        for name, group in by_name.items():
            count = Counter(each.outcome for each in group)
            outcomes = count["passed"], count["failed"], count["inconclusive"]
            tallies.append(_Tally(name, len(group), *outcomes, max(map(self._error, group))))
        return tallies

    def _blocks(self) -> list[Block]:
        blocks: list[Block] = [
            self._headline(),
            f"Method: {self.method}. {self.n_checked:,} checked, {self.n_passed:,} passed, "
            f"{self.n_failed:,} failed, {self.n_inconclusive:,} inconclusive. "
            f"Largest relative error: {self.largest_error:.1e}.",
        ]
        if self.comparisons:
            blocks += self._tensor_table()
        if self.n_failed:
            blocks.append(_worst_table(self.worst))
        reasons = Counter(c.reason for c in self.comparisons if c.outcome == "inconclusive")
        blocks += [f"{count:,} inconclusive: {reason}." for reason, count in reasons.items()]
        if self.unverified:
            blocks.append(f"Nothing could be verified of {name_list(self.unverified)}.")
        if self.skipped:
            blocks.append(f"Not checked: {name_list(self.skipped)}.")
        blocks += [f"{f.severity} ({f.rule}): {f.message} {f.advice}" for f in self.findings]
        return blocks

    def _headline(self) -> str:
        if failed := self.failed:
            where = f"{counted(len(failed), 'tensor')}: {name_list(failed)}"
            return f"Gradient check FAILED for {where}."
        if self.passed:
            return "Gradient check passed."
        if not self.comparisons:
            cause = "no trainable parameter or floating-point input was selected"
        elif not self.reached:
            cause = "the loss depends on none of the tensors (does loss_fn use its arguments?)"
        else:
            cause = (
                "wherever the loss has a gradient, the check was inconclusive (try other inputs)"
            )
        return f"Gradient check verified NOTHING: {cause}."

    def _tensor_table(self) -> list[Block]:
        tallies = self._tallies()
        by_concern = sorted(tallies, key=lambda t: (not t.failed, not t.inconclusive))
        shown = set(by_concern[:_TENSORS_SHOWN])
        rows = [
            [t.name, _result(t), *(f"{count:,}" for count in t[1:5]), f"{t.largest_error:.1e}"]
            for t in tallies
            if t in shown
        ]
        header = ["tensor", "result", *_Tally._fields[1:5], "largest error"]
        table = Table(header, rows, text_columns=(0, 1))
        if rest := len(tallies) - len(rows):
            return [table, f"{rest:,} more: to_pandas('tensor') lists them all."]
        return [table]


def _result(tally: _Tally) -> str:
    return "FAILED" if tally.failed else "ok" if tally.passed else "unverified"


def _worst_table(worst: Iterable[ElementComparison]) -> Table:
    rows = [
        [_place(c), f"{c.analytic:.7g}", f"{c.numerical:.7g}", f"{c.rel_error:.1e}", _remark(c)]
        for c in worst
    ]
    return Table(["worst", "analytic", "numerical", "error", "remark"], rows, text_columns=(0, 4))


def _remark(comparison: ElementComparison) -> str:
    """The ratio gives many faults away: -1 is a sign, 2 or 0.5 a forgotten factor."""
    if comparison.reason or not comparison.numerical:
        return comparison.reason
    return f"{comparison.analytic / comparison.numerical + 0:.6g} times the numerical"


def _place(comparison: ElementComparison) -> str:
    if comparison.index is None:
        return f"{comparison.name} (as a whole)"
    return comparison.name + (str(list(comparison.index)) if comparison.index else "")
