"""Computes lag, skew, verdicts, attribution and plans. It does no I/O, and callers pass in the time."""
