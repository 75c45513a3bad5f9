"""Reads pages, single letters and counts from a dead-letter topic."""
