"""Commits made on a group's behalf, as `kafka-consumer-groups --reset-offsets` makes them."""

from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition

from tests.support.waiting import until


def commit(kafka, group, topic, offsets, note=""):
    """A coordinator that is still loading fails each partition, and not the call."""
    admin, errors = kafka.admin(), []

    def accepted():
        commits = [TopicPartition(topic, number, offset, note) for number, offset in offsets.items()]
        request = ConsumerGroupTopicPartitions(group, commits)
        result = admin.alter_consumer_group_offsets([request], request_timeout=90)[group].result()
        errors[:] = [each.error for each in result.topic_partitions if each.error]
        return not errors

    until(accepted, lambda: errors)
