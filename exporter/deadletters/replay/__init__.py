"""Sends dead letters back to their source, and records which were sent."""
