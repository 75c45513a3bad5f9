"""Lag, skew, verdicts, attribution and planning: pure functions, with time passed in."""
