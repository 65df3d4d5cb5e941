"""Reading the event files of TensorBoard."""
