"""HTML pages, their plots, and model cards."""
