"""Calls to a Kafka cluster, with deadlines, retries and byte budgets."""
