"""Browsing and replaying dead letters."""
