"""A Quix Streams application, with its default at-least-once checkpoints."""

import json
import sys

from quixstreams import Application

from tests.bench.rivals.rules import Rejected, validated, zone_finder


def main(bootstrap, source, output, dlq, zones, **_):
    find_zone = zone_finder(zones)

    def judge(value):
        try:
            return None, validated(value, find_zone)
        except Rejected as rule:
            return str(rule), value

    app = Application(
        bootstrap,
        consumer_group=output,
        auto_offset_reset="earliest",
        auto_create_topics=False,
        producer_extra_config={"compression.type": "zstd"},
        loglevel="ERROR",
    )
    judged = app.dataframe(app.topic(source, value_deserializer="bytes")).apply(judge)
    fit, unfit = judged.filter(lambda pair: pair[0] is None), judged.filter(lambda pair: pair[0] is not None)
    fit.apply(lambda pair: pair[1]).to_topic(app.topic(output, value_serializer="bytes"))
    unfit = unfit.set_headers(lambda pair, *_: [("rule", pair[0])])
    unfit.apply(lambda pair: pair[1]).to_topic(app.topic(dlq, value_serializer="bytes"))
    app.run()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
