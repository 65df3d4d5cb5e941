"""Checks to run before training: of the set-up, and of the gradients."""

from nbmonitor.checks.gradients import check_gradients
from nbmonitor.checks.model import check_model
from nbmonitor.checks.report import GradientReport

__all__ = ["GradientReport", "check_gradients", "check_model"]
