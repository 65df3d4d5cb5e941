"""Everything that shows a run: the bounded history, the widget, saved copies and figures."""
