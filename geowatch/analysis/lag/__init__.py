"""Computes lag, skew and verdicts from the polls, with no I/O."""
