"""What the validator is measured against. Each runs as `python -m tests.bench.rivals.NAME JOB_JSON`."""
