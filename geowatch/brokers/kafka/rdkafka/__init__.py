"""Group membership and all writes, on librdkafka (confluent-kafka)."""
