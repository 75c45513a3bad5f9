"""Worker processes that pass fit events on and dead-letter the rest."""
