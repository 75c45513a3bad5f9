"""Lag, skew and verdicts, as pure functions of the polls."""
