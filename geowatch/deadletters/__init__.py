"""The headers of a dead letter: how they are written and how they are read."""
