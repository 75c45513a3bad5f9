"""Chooses the salts that even out a topic's sampled traffic."""
