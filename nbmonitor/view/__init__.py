"""Everything that draws a run: the dashboard, its saved copy, figures and the progress bar."""
