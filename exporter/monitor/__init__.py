"""Lag, rates and verdicts, from polls of the broker."""
