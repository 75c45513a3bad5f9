"""Redis Streams behind the broker interface."""
