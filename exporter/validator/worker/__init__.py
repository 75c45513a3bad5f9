"""The worker process, which validates records and writes their outcomes."""
