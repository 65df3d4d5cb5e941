"""Findings: what is wrong with the training, read from its records."""

from nbmonitor.diagnosis.timeline import Diagnosis
from nbmonitor.diagnosis.verdicts import RULES

__all__ = ["RULES", "Diagnosis"]
