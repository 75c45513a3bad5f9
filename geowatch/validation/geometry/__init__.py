"""Geometry in every encoding, read strictly and within limits."""
