"""Probes of the training loop, for faults that no recorded number shows."""
