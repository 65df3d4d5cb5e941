"""torch in, records out."""
