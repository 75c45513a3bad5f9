"""Finds the cells on each partition, and their rates, from sampled records."""
