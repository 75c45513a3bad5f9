"""Keeps incidents, events and thinned series in SQLite, and serves them and their reports."""
