"""Decoders that turn a record's bytes into an event."""
