"""Codecs: they turn a record's bytes into an event, and back. `decoder.Decoder` is the entry point."""
