"""Polls the broker for lag and rates, and gives each group a verdict."""
