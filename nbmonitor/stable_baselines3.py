"""An output format for Stable-Baselines3."""
