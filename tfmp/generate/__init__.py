"""Search, scoring, metrics and export."""
