"""Findings: what is wrong with the training, read from its records."""

RULES = (
    "non_finite",
    "not_updating",
    "hidden_layer",
    "foreign_parameter",
    "duplicate_parameter",
    "gradient_shape",
)
