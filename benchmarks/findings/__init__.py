"""Trains healthy and faulty networks, and scores the findings: `python -m benchmarks.findings`."""
