"""Accuracy, F1 and the other metrics, from batches of outputs and targets."""
