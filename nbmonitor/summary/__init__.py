"""A writer with the methods of TensorBoard's."""
