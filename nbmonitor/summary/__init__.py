"""A writer with the methods of TensorBoard's."""

from nbmonitor.summary.writer import SummaryWriter

__all__ = ["SummaryWriter"]
