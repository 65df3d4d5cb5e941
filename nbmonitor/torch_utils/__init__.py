"""Helpers over torch: the watched models, hooks, devices and ranks."""
