"""With redis-py: the rules on one entry at a time, or a pipelined copy that looks at no event."""

import json
import sys

import redis

from tests.bench.rivals.rules import Rejected, validated, zone_finder


def main(url, source, output, dlq, zones, shards, copy, **_):
    client = redis.Redis.from_url(url, protocol=2)
    streams = {f"{source}:{shard}": ">" for shard in range(shards)}
    for stream in streams:
        client.xgroup_create(stream, output, "0")
    find_zone = zone_finder(zones)
    while True:
        for stream, entries in client.xreadgroup(output, "rival", streams, 500 if copy else 1, block=500):
            shard = stream.decode().rpartition(":")[2]
            if copy:
                _copy(client, stream, output, f"{output}:{shard}", entries)
                continue
            [(entry, fields)] = entries
            try:
                client.xadd(f"{output}:{shard}", fields | {b"data": validated(fields[b"data"], find_zone)})
            except Rejected as rule:
                client.xadd(f"{dlq}:0", fields | {b"rule": str(rule)})
            client.xack(stream, output, entry)


def _copy(client, stream, group, target, entries):
    pipe = client.pipeline(transaction=False)
    for _, fields in entries:
        pipe.xadd(target, fields)
    pipe.xack(stream, group, *[entry for entry, _ in entries]).execute()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
