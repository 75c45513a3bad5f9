"""Samples the watched topics, to tell which cells their traffic comes from."""
