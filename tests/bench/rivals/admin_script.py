"""A lag exporter as a script on confluent-kafka's AdminClient, with all requests in flight together.

It makes one cycle for each line on its input, and prints that cycle's CPU time and number of series.
"""

import json
import sys
import time

from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec


def cycle(admin, prefix):
    """Return the metrics page: each group's members, and its lag on each partition."""
    listed = admin.list_consumer_groups().result().valid
    groups = [group.group_id for group in listed if group.group_id.startswith(prefix)]
    commits = {}
    for group in groups:
        commits |= admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)])
    descriptions = admin.describe_consumer_groups(groups)
    topics = [topic for name, topic in admin.list_topics().topics.items() if name.startswith(prefix)]
    wanted = {TopicPartition(t.topic, number): OffsetSpec.latest() for t in topics for number in t.partitions}
    ends = {(at.topic, at.partition): end.result().offset for at, end in admin.list_offsets(wanted).items()}
    lines = []
    for group in groups:
        lines.append(f'members{{group="{group}"}} {len(descriptions[group].result().members)}')
        for at in commits[group].result().topic_partitions:
            lag = ends[at.topic, at.partition] - at.offset
            lines.append(f'lag{{group="{group}",topic="{at.topic}",partition="{at.partition}"}} {lag}')
    return "\n".join(lines).encode()


def main(bootstrap, prefix):
    admin = AdminClient({"bootstrap.servers": bootstrap, "socket.timeout.ms": 120_000})
    for _ in sys.stdin:
        began, cpu = time.perf_counter(), time.process_time()
        page = cycle(admin, prefix)
        seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
        print(json.dumps([seconds, cpu, page.count(b"\nlag{")]), flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
