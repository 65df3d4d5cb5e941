"""One open run, with neither torch nor a model: its file, its records and their listeners."""
