"""The diagnosis: rules that read a run's records and say what is wrong with the training."""

from nbmonitor.diagnosis.listener import Diagnosis
from nbmonitor.diagnosis.registry import RULES

__all__ = ["RULES", "Diagnosis"]
