"""What watching costs, beside TensorBoard and W&B. docs/performance.md gives the method."""
