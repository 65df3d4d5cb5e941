"""A tracker for accelerate."""
