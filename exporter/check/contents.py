"""Checks the latest records of each topic: their keys, the configured field paths, and the rules."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from exporter.monitor.watchlist import Watchlist
from exporter.sampling.reader import USUAL_RESOLUTION
from geowatch.analysis.attribution.cells import Attribution, attribute
from geowatch.analysis.attribution.sample import SampledRecord, fetch_of, pool
from geowatch.brokers import Broker, Denied, Finding, Record, Topic
from geowatch.config.daemon import Config
from geowatch.config.fields import FieldPaths
from geowatch.config.monitor import StreamSettings
from geowatch.errors import GeowatchError, Unavailable
from geowatch.feed.topic import DecodedRecords, decode_records, latest_records
from geowatch.spatial.grids import GRIDS
from geowatch.text import counted, printable
from geowatch.validation.areas.index import Areas
from geowatch.validation.checker import Checker
from geowatch.validation.codecs.decoder import Decoder
from geowatch.validation.detection import EventLayout, detect_layout, field_paths, nearest_path
from geowatch.validation.fields import find
from geowatch.validation.position import position_of

MAX_TOPICS = 20
MAX_PARTITIONS = 16
MAX_RECORDS = 800
WARN_INVALID_SHARE = 0.25


@dataclass(frozen=True)
class TopicContents:
    """What the latest records of one topic show."""

    topic: Topic
    records: list[Record]
    decoded: DecodedRecords
    layout: EventLayout
    traffic: Attribution

    def summary(self) -> str:
        if not self.records:
            return "The topic has no records yet."
        return " ".join(filter(None, [_keys_finding("", self).message, self.decoded.problem]))


async def read_contents(
    config: Config, broker: Broker, topic: Topic, stream: StreamSettings
) -> TopicContents:
    """Read the latest records, and find their cells as the sampler does."""
    latest = await latest_records(broker, topic.name, MAX_RECORDS, MAX_PARTITIONS)
    records = [record for records in latest.values() for record in records]
    defaults = config.default_rules(topic.name)
    decoded = decode_records(records, Decoder(stream.rules(defaults), config.registry))
    layout = detect_layout(decoded.readable, stream, defaults, stream.entity_field)
    positions = (position_of(event.fields, layout.rules) for event in decoded.events)
    sampled = (
        SampledRecord(event.key, position and position[::-1])
        for event, position in zip(decoded.events, positions, strict=True)
    )
    resolution = USUAL_RESOLUTION if stream.resolution is None else stream.resolution
    fetches = [
        fetch_of(number, 0, 1, islice(sampled, len(run)), resolution) for number, run in latest.items()
    ]
    counts = np.array([len(latest.get(number, ())) for number in range(max(topic.partitions) + 1)], float)
    return TopicContents(topic, records, decoded, layout, attribute(pool(fetches, counts, 0, 1), stream.grid))


async def check_records(
    config: Config, broker: Broker, watchlist: Watchlist, watched: Mapping[str, Topic], areas: Areas | None
) -> list[Finding]:
    """Check the watched topics. Streams with `sample = false` are not read."""
    validator = config.validator
    sampled = [name for name in watched if watchlist.streams(name)[0].sample]
    sampled.sort(key=lambda name: name not in watchlist.named)
    findings = []
    for name in sampled[:MAX_TOPICS]:
        subject, stream = f"keys of {name}", watchlist.streams(name)[0]
        try:
            contents = await read_contents(config, broker, watched[name], stream)
        except Denied:
            continue  # Another finding reports the missing permission.
        except GeowatchError as error:
            findings.append(Finding("warning", subject, str(error), "Fix that, and run the check again."))
            continue
        if not contents.records:
            findings.append(Finding("ok", subject, contents.summary()))
            continue
        findings.append(_keys_finding(subject, contents))
        paths = stream.own_paths | ({"entity_field": stream.entity_field} if stream.entity_field else {})
        if validator is not None and name == validator.input_topic:
            paths |= {
                key: path
                for key in FieldPaths.model_fields.keys() & validator.model_fields_set
                if key.endswith("_field") and (path := getattr(validator, key))
            }
            findings.append(
                _rules_finding(
                    f"events of {name}", Checker(validator, areas, registry=config.registry), contents.records
                )
            )
        findings += _field_findings(f"fields of {name}", paths, contents)
    if len(sampled) > MAX_TOPICS:
        skipped = counted(len(sampled) - MAX_TOPICS, "more topic")
        findings.append(Finding("ok", "keys", f"{skipped} not read."))
    return findings


def _field_findings(subject: str, paths: Mapping[str, str], contents: TopicContents) -> Iterator[Finding]:
    """Try each configured path on the events, and report what was detected for the others."""
    events = contents.decoded.readable
    if not events:
        if paths and contents.decoded.problem:
            fix = "Check format and schema_file, or the [registry] section."
            yield Finding("warning", subject, contents.decoded.problem, fix)
        return
    for key, path in sorted(paths.items()):
        holding = sum(find(event.fields, path) is not None for event in events)
        message = f'{key} = "{path}" is in {holding:,} of {counted(len(events), "event")}.'
        if holding >= (1 - WARN_INVALID_SHARE) * len(events):
            yield Finding("ok", subject, message)
            continue
        others = [other for other in field_paths(events) if other != path]
        nearest = nearest_path(path, others)
        fix = f'Did you mean "{nearest}"?' if nearest else f"The events have: {', '.join(others[:20])}."
        yield Finding("warning", subject, message, fix)
    yield from (Finding("ok", subject, note) for note in contents.layout.notes())


def _keys_finding(subject: str, contents: TopicContents) -> Finding:
    traffic, topic = contents.traffic, contents.topic
    sample = traffic.sample
    example = next((f"such as {printable(key, 40)}" for key in sample.keys if key is not None), None)
    if traffic.source != "key":
        keys = f"Keys {example} are not cells" if example else "Records have no keys"
        if traffic.source == "payload":
            return Finding(
                "ok", subject, f"{keys}. Places come from the events; salting needs keys that are cells."
            )
        fix = (
            "Under [[streams]], set the position's fields, or grid if the keys are cells, or sample = false."
        )
        return Finding(
            "warning", subject, f"{keys}, and no event has a position: no place can be named.", fix
        )
    grid, share = GRIDS[traffic.grid or "h3"], float((traffic.cell >= 0).mean())
    salted = float(traffic.salted_rate.sum() / len(sample))
    cells = (
        f"{share:.0%} of the last {len(sample):,} are {grid.name} cells at {grid.size_name} {traffic.size}"
    )
    cells += f", such as {traffic.cells[0]}" + (f"; {salted:.0%} are salted" if salted else "")
    if topic.unsaltable:
        return Finding("ok", subject, f"{cells}. {topic.unsaltable}")
    if traffic.mix is None:
        fix = "Have producers choose the partition by key, with their client's default partitioner."
        return Finding(
            "warning", subject, f"{cells}. No known partitioner matches: salts cannot be planned.", fix
        )
    if len(topic.partitions) == 1:
        return Finding("ok", subject, f"{cells}.")
    return Finding("ok", subject, f"{cells}. Their partitions match {' and '.join(traffic.mix)}.")


def _rules_finding(subject: str, checker: Checker, records: Sequence[Record]) -> Finding:
    values = [record.value for record in records]
    try:
        outcomes = checker.check(values, [record.headers for record in records])
    except Unavailable as error:
        return Finding("failure", subject, str(error), "The validator waits until this is fixed.")
    failures = [failure for failure in outcomes.failures if failure]
    message = f"{len(values) - len(failures):,} of the last {len(values):,} are valid."
    if len(failures) <= WARN_INVALID_SHARE * len(values):
        return Finding("ok", subject, message)
    ((rule, count),) = Counter(failure.rule for failure in failures).most_common(1)
    reason = next(failure.reason for failure in failures if failure.rule == rule)
    fix = "Check the field names and the areas under [validator], or these events become dead letters."
    return Finding("warning", subject, f"{message} {count:,} fail {rule}: {printable(reason, 200)}", fix)
