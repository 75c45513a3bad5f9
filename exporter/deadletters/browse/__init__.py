"""Pages, single letters and counts of a dead-letter topic."""
